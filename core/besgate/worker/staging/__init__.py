"""A job's transfers. Each pass has a worker to itself, so that ending that ends the transfer."""
