"""The limits that are counted in memory: rates and connections."""

import time
from collections import Counter
from collections.abc import Hashable

from besgate.model import OverLimit

_PRUNE_AT = 10_000


class Rate:
    """Allows each key `count` events in a `period`, all at once or spread out.

    Each event costs its share of the period, and the time that passes pays it off.
    """

    def __init__(self, count: float, period: float) -> None:
        self._cost, self._period = period / count, period
        self._paid_until: dict[Hashable, float] = {}
        self._prune_at = _PRUNE_AT

    def wait(self, key: Hashable) -> float:
        """The seconds until there is room for one more."""
        debt = self._paid_until.get(key, 0.0) - time.monotonic()
        return max(debt - max(self._period - self._cost, 0), 0)

    def charge(self, key: Hashable) -> None:
        now = time.monotonic()
        if len(self._paid_until) > self._prune_at:
            self._paid_until = {k: until for k, until in self._paid_until.items() if until > now}
            self._prune_at = max(2 * len(self._paid_until), _PRUNE_AT)
        self._paid_until[key] = max(self._paid_until.get(key, 0.0), now) + self._cost

    def refund(self, key: Hashable) -> None:
        if key in self._paid_until:
            self._paid_until[key] -= self._cost

    def take(self, key: Hashable, refusal: str) -> None:
        if wait := self.wait(key):
            raise OverLimit(refusal, retry_after=wait)
        self.charge(key)


class ConnectionLimit:
    """A connection counts for the user who last used it, until it closes. Those that begin with
    control are counted apart, so that clients which only wait cannot keep a cancel out."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._claims: dict[Hashable, tuple[str, bool]] = {}
        self._counts: Counter[tuple[str, bool]] = Counter()

    def claim(self, connection: Hashable, user: str, is_control: bool) -> bool:
        """Returns whether it is counted as one for control."""
        if (claim := self._claims.get(connection)) is None or claim[0] != user:
            if self._counts[claim := (user, is_control)] >= self._limit:
                message = f"{user} has {self._limit:,} connections open, which is the limit"
                raise OverLimit(message, retry_after=1)
            self.release(connection)
            self._claims[connection] = claim
            self._counts[claim] += 1
        return claim[1]

    def release(self, connection: Hashable) -> None:
        if (claim := self._claims.pop(connection, None)) is not None:
            self._counts[claim] -= 1
            if not self._counts[claim]:
                del self._counts[claim]
