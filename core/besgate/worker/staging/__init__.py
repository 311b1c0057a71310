"""A job's transfers. Each pass has a worker to itself, so that ending that ends the transfer.

No other worker imports `passes`, as that needs the plugins, which are slow to load.
"""

from collections.abc import Callable

on_staged: Callable[[int, bool], None]
"""Takes the bytes of a transfer that has succeeded, and whether it was inward. A worker sets it."""
