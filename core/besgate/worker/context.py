"""What holds for a worker's whole process. `__main__` sets it before the first task."""

from collections.abc import Callable

site_mode = False
on_staged: Callable[[int, bool], None]
"""Takes the bytes of a transfer that has succeeded, and whether it was inward."""
