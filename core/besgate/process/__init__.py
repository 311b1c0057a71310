"""The service's processes: starting them, talking to them, and running one as a user."""
