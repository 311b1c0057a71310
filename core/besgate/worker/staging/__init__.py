"""A job's transfers. Each pass has a worker to itself, so that ending that ends the transfer.

No other worker imports `passes`, as that needs the plugins, which are slow to load.
"""
