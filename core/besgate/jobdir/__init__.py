"""A job's directory, and the scripts and records in it."""
