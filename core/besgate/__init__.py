"""besgate: a job service for HPC clusters.

This module has what a program needs to run jobs: the `Client`, the `Executor` with its futures, and
the values that they take and give. The errors and the remaining values are in `besgate.model`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from besgate import search_path

search_path.prefer_own_packages()  # before anything that we depend on is imported

from besgate.model import (  # noqa: E402
    BesgateError,
    Change,
    FileSystem,
    Job,
    JobInfo,
    Limits,
    Outcome,
    Resources,
    Staging,
    State,
)

if TYPE_CHECKING:
    from besgate.client import Client
    from besgate.client.executor import Executor
    from besgate.client.future import JobFuture
    from besgate.client.user_files import UserFiles

__all__ = [
    "BesgateError",
    "Change",
    "Client",
    "Executor",
    "FileSystem",
    "Job",
    "JobFuture",
    "JobInfo",
    "Limits",
    "Outcome",
    "Resources",
    "Staging",
    "State",
    "UserFiles",
]

# Every worker imports this package, and none of them needs HTTP.
_LAZY = {
    "Client": "client",
    "Executor": "executor",
    "JobFuture": "future",
    "UserFiles": "user_files",
}

if not TYPE_CHECKING:  # or a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"besgate.client.{_LAZY[name]}"), name)
