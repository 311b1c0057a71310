"""The tasks that only ask a backend."""

from collections.abc import Mapping
from typing import Any

import attrs

from besgate.backend import Backend, Booked, Booking
from besgate.model import Node, Queue


def hides_jobs(backend: Backend[Any]) -> str | None:
    """Why this account cannot see other users' jobs, if it cannot."""
    if (by_user := backend.settings.poll_by_user) is not None:
        return "poll_by_user is set" if by_user else None
    return backend.hides_jobs()


def diagnose(backend: Backend[Any]) -> tuple[str, ...]:
    return tuple(backend.diagnose())


def nodes(backend: Backend[Any], its_name: str = "") -> tuple[Node, ...]:
    return tuple(attrs.evolve(n, backend=its_name) for n in backend.nodes())


def queues(backend: Backend[Any], its_name: str) -> tuple[Queue, ...]:
    return tuple(attrs.evolve(q, backend=its_name) for q in backend.queues())


def access_rules(backend: Backend[Any]) -> Mapping[str, str]:
    return dict(backend.access_rules())


def reserve(backend: Backend[Any], booking: Booking) -> str:
    return backend.reserve(booking)


def reservations(backend: Backend[Any]) -> tuple[Booked, ...]:
    return tuple(backend.reservations())


def unreserve(backend: Backend[Any], native_id: str) -> None:
    backend.unreserve(native_id)
