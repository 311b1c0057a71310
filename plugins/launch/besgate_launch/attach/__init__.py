"""`besgate attach`: `command` and `session` are its client, and run on any system."""
