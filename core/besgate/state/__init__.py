"""The state directory and its database: opening them, and backing up, restoring and moving them."""
