"""The tasks that add a little to a backend's answer. Its other methods are tasks as they are."""

from typing import Any

import attrs

from besgate.backend import Backend
from besgate.model import Node, Queue


def hides_jobs(backend: Backend[Any]) -> str | None:
    """Why this account cannot see other users' jobs, if it cannot."""
    if (by_user := backend.settings.poll_by_user) is not None:
        return "poll_by_user is set" if by_user else None
    return backend.hides_jobs()


def nodes(backend: Backend[Any], its_name: str = "") -> tuple[Node, ...]:
    return tuple(attrs.evolve(n, backend=its_name) for n in backend.nodes())


def queues(backend: Backend[Any], its_name: str) -> tuple[Queue, ...]:
    return tuple(attrs.evolve(q, backend=its_name) for q in backend.queues())
