"""What every task is given, before the arguments that its caller has sent."""

from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen

from besgate.backend import Backend

OnStaged = Callable[[int, bool], None]
"""Takes the bytes of a transfer that has succeeded, and whether it was inward."""


@frozen
class TaskContext:
    backends: Mapping[str, Backend[Any]]
    site_mode: bool
    staged: OnStaged
