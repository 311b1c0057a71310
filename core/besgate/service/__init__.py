"""The operations, and who may use them. `session` is the way in, and nothing here knows HTTP."""
