"""The `[plugins.ares]` table, and whether its rules allow a reservation."""

from collections.abc import Sequence
from datetime import timedelta
from fnmatch import fnmatchcase

from attrs import field, frozen
from attrs.validators import ge, gt, le, optional

from besgate.model import CallerInfo, Duration, Role, Seconds, UnsupportedFeature
from besgate_ares.records import ReservationRecord, in_words

_TIME = optional([gt(0), le(10**10)])


@frozen(kw_only=True)
class ReservationRule:
    users: tuple[str, ...]
    """Shell patterns for those who may reserve."""
    backends: tuple[str, ...] = ("*",)
    """Shell patterns for where they may."""
    max_slots: int | None = field(default=None, validator=optional(gt(0)))
    """The most cores at any moment, over all of a user's reservations."""
    max_duration: Seconds | None = field(default=None, validator=_TIME)
    """The longest reservation."""
    max_ahead: Seconds | None = field(default=None, validator=_TIME)
    """How far ahead a reservation may start."""
    max_count: int | None = field(default=None, validator=optional(ge(0)))
    """The most reservations of one user that are not over."""

    def applies_to(self, user: str, backend: str) -> bool:
        return _matches(user, self.users) and _matches(backend, self.backends)

    def check(
        self, new: ReservationRecord, others: Sequence[ReservationRecord], now: float
    ) -> None:
        """`others` are the owner's that are not over. Those on the rule's backends count."""
        held = [record for record in others if _matches(record.backend, self.backends)]
        if self.max_count is not None and len(held) >= self.max_count:
            message = f"you may hold {self.max_count} reservations, and have {len(held)}"
            raise UnsupportedFeature(message)
        if self.max_duration and new.end - new.start > self.max_duration:
            longest, asked = _span(self.max_duration), _span(new.end - new.start)
            raise UnsupportedFeature(f"you may reserve for {longest}, not {asked}", ["end"])
        if self.max_ahead and new.start > (latest := now + self.max_ahead):
            message = f"you may reserve {_span(self.max_ahead)} ahead: from {in_words(latest)}"
            raise UnsupportedFeature(f"{message} at the latest", ["start"])
        if self.max_slots and new.slots + (busy := _most_slots(held, new)) > self.max_slots:
            message = f"you may hold {self.max_slots} slots at a time, and ask for {new.slots}"
            beside = f" beside the {busy} that you have then" if busy else ""
            raise UnsupportedFeature(message + beside, ["slots"])


@frozen(kw_only=True)
class AresSettings:
    rules: tuple[ReservationRule, ...] = ()
    poll_interval: Duration = field(default=30.0, validator=gt(0))
    """How often a scheduler that holds reservations is asked for its list."""
    keep_for: Duration = field(default=7 * 86400.0, validator=ge(0))
    """How long a reservation that is over is remembered."""

    def rule_for(self, caller: CallerInfo, backend: str) -> ReservationRule | None:
        """The first that applies. With none, only an administrator may reserve."""
        fallback = ReservationRule(users=("*",)) if caller.role is Role.ADMIN else None
        return next((r for r in self.rules if r.applies_to(caller.name, backend)), fallback)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _span(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removesuffix(", 0:00:00")


def _most_slots(held: Sequence[ReservationRecord], new: ReservationRecord) -> int:
    """At any moment of the new one. The sum can only rise where a reservation starts."""
    moments = {new.start, *(r.start for r in held if new.start < r.start < new.end)}
    return max(sum(r.slots for r in held if r.start <= moment < r.end) for moment in moments)
