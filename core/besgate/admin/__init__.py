"""The commands that need the server's code, and start-up."""
