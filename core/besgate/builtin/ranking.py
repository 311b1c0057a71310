"""Ranks the backends that would take a job: by health, room, preference and load."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from operator import itemgetter
from typing import Self

from attrs import frozen

from besgate.hookspecs import Site, Target, hookimpl
from besgate.model import ServiceUnavailable, State

_RECOUNT_SECONDS = 1.0

Unfinished = Callable[[str], Mapping[State, int]]


@frozen(kw_only=True)
class Standing:
    """How well placed a backend is to take another job."""

    healthy: bool
    """It answers, and not all of its nodes are offline."""
    is_full: bool
    load: float
    """Pending jobs and busy CPUs, for each CPU that is online."""

    @classmethod
    def of(cls, target: Target, jobs: Counter[State], answers: bool) -> Self:
        try:
            nodes = target.nodes
        except ServiceUnavailable:
            nodes, answers = (), False
        online = [node for node in nodes if node.online]
        busy = max(sum(node.cpus_used or 0 for node in online), jobs[State.RUNNING])
        pending, spill_at = jobs[State.PENDING], target.own_settings.spill_at
        return cls(
            healthy=answers and bool(online or not nodes),
            is_full=spill_at is not None and pending >= spill_at,
            load=(pending + busy) / (sum(node.cpus or 1 for node in online) or 1),
        )

    def __str__(self) -> str:
        return f"load {self.load:.2f}" if self.healthy else "down"


class Ranking:
    """Jobs are counted in the store once a second. Those that are accepted in between are added,
    and so are those that are still on their way to the store."""

    def __init__(self) -> None:
        self._counted: dict[str, tuple[float, Counter[State]]] = {}
        self._unstored = Counter[str]()
        self._lock = threading.Lock()  # each choice must see the jobs of the one before

    @hookimpl(trylast=True)
    def besgate_rank(
        self,
        candidates: Sequence[tuple[Target, float, int]],
        is_choice: bool,
        unfinished: Unfinished,
        problem: Callable[[str], str | None],
        until_stored: ExitStack,
    ) -> dict[str, str]:
        def place(target: Target, favour: float) -> tuple[tuple[float, ...], str, str]:
            jobs = self._jobs(target.name, unfinished)
            standing = Standing.of(target, jobs, answers=problem(target.name) is None)
            preference = target.own_settings.preference + favour
            rank = not standing.healthy, standing.is_full, -preference, standing.load
            return rank, target.name, f"preference {preference:g}, {standing}"

        sizes = {target.name: size for target, _, size in candidates}
        with self._lock:
            if is_choice:
                places = [place(target, favour) for target, favour, _ in candidates]
                ranked = {name: why for _, name, why in sorted(places, key=itemgetter(0))}
            else:  # its jobs are only counted
                ranked = dict.fromkeys(sizes, "named")
            chosen = next(iter(ranked))
            self._add(chosen, sizes[chosen])
        until_stored.callback(self._settle, chosen, sizes[chosen])
        return ranked

    def _jobs(self, backend: str, unfinished: Unfinished) -> Counter[State]:
        due, counts = self._counted.get(backend, (0, Counter()))
        if (now := time.monotonic()) >= due:
            counts = Counter(unfinished(backend))
            counts[State.PENDING] += self._unstored[backend]
            self._counted[backend] = now + _RECOUNT_SECONDS, counts
        return counts

    def _add(self, backend: str, size: int) -> None:
        self._unstored[backend] += size
        if backend in self._counted:
            self._counted[backend][1][State.PENDING] += size

    def _settle(self, backend: str, size: int) -> None:
        with self._lock:
            self._unstored[backend] -= size


@frozen
class _Settings:
    """None: `preference` and `spill_at` are keys of each backend."""


@hookimpl
def besgate_configure(site: Site) -> Ranking:
    site.settings(_Settings)
    return Ranking()
