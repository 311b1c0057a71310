"""Decides which waiting jobs fit in their quotas and licences."""

from collections import Counter
from collections.abc import Mapping

from besgate.hookspecs import ActivationFilter, Applicant
from besgate_policy.pools import Pool, shares
from besgate_policy.rules import Settings, Subject


class Round(ActivationFilter):
    """Each pool has a line. A job stands only in that of the narrowest pool that it lacks, so one
    that is over its user's quota keeps nobody from a licence. Nobody overtakes in a line."""

    def __init__(self, settings: Settings, previous: "Round | None" = None) -> None:
        self._settings = settings
        self._taken: Counter[Pool] = Counter()
        self._lined_up: set[Pool] = set()
        self._lines_led: dict[int, set[Pool]] = {}
        """For each job that is first in a line: that pool, and those it was first for before."""
        self._led_before: Mapping[int, set[Pool]] = previous._lines_led if previous else {}

    def count(self, job: Applicant) -> None:
        self._taken.update(self._shares(job))

    def obstacle(self, job: Applicant) -> str | None:
        needed = self._shares(job)
        for pool, share in needed.items():
            if share > pool.size:  # it has shrunk since the job was admitted, and forms no line
                return f"it needs {share:,} of {pool}, so it waits until the site raises that"
        lacking = [
            pool
            for pool, share in needed.items()
            if pool in self._lined_up or self._taken[pool] + share > pool.size
        ]
        if not lacking:
            return None
        if (awaited := min(lacking)) not in self._lined_up:
            self._lead_line(job, awaited, needed)
        return f"it waits for {awaited}"

    def _lead_line(self, job: Applicant, awaited: Pool, needed: Mapping[Pool, int]) -> None:
        """It keeps the room that it has already waited for in narrower pools. Otherwise two
        streams of small jobs could send it from one line to the other for ever."""
        self._lined_up.add(awaited)
        won = {pool for pool in self._led_before.get(job.id, ()) if pool < awaited}
        self._taken.update({pool: needed.get(pool, 0) for pool in won})
        self._lines_led[job.id] = {*won, awaited}

    def _shares(self, job: Applicant) -> dict[Pool, int]:
        subject = Subject.of(job.owner, job.identity, job.account, job.backend, job.resources)
        return shares(self._settings, subject, job.resources)
