"""The terms that select jobs."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from besgate.hookspecs import Element, JobTerm, StateModel, required_attribute
from besgate.model import (
    Between,
    Condition,
    Equals,
    HasKey,
    HasLabel,
    Outcome,
    Phase,
    State,
    parse_duration,
)

_LONGEST = 2**63 - 1


class _Exact(JobTerm):
    field: str

    def conditions(self, value: str) -> Iterator[Condition]:
        if not value:
            raise ValueError("it is empty")
        yield Equals(self.field, value)


class UserName(_Exact):
    """The Unix account that the job runs as."""

    name, field = "UserName", "account"


class Owner(_Exact):
    """The user who submitted the job."""

    name, field = "Owner", "owner"


class Project(_Exact):
    """The project that the job is charged to."""

    name, field = "Project", "project"


class Queue(_Exact):
    """The job's queue."""

    name, field = "Queue", "queue"


class JobName(_Exact):
    """The job's whole name."""

    name, field = "JobName", "name"

    def text(self, element: Element) -> str:
        return super().text(element) and (element.text or "")  # a name may have padding


def _one_of(value: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    if value.lower() not in by_lower_case:
        raise ValueError(f"{value!r:.60} is not one of {', '.join(by_lower_case.values())}")
    return by_lower_case[value.lower()]


class StateTerm(JobTerm):
    """Pending, Running, Finished, Failed or Cancelled."""

    name = "State"

    def conditions(self, value: str) -> Iterator[Condition]:
        yield Equals("state", _one_of(value, map(str, State)))


class OutcomeTerm(JobTerm):
    """How the job ended, such as time_limit. `unsuccessful` is every outcome but succeeded."""

    name = "Outcome"

    def conditions(self, value: str) -> Iterator[Condition]:
        chosen = _one_of(value, ("unsuccessful", *map(str, Outcome)))
        for outcome in Outcome:
            if outcome == chosen or (chosen == "unsuccessful" and outcome != Outcome.SUCCEEDED):
                yield Equals("outcome", str(outcome))


class Substate(JobTerm):
    """One of the state model's sub-states, such as Held."""

    name = "Substate"

    def __init__(self, model: StateModel) -> None:
        self._model = model

    def conditions(self, value: str) -> Iterator[Condition]:
        statuses = (
            self._model.status(phase, previous)
            for previous in (State.PENDING, State.RUNNING)
            for phase in Phase
            if phase is not Phase.DONE
        )
        yield Equals("substate", _one_of(value, filter(None, (s.substate for s in statuses))))


class Label(JobTerm):
    """NAME=VALUE, or NAME alone for any value."""

    name = "Label"

    def conditions(self, value: str) -> Iterator[Condition]:
        if not value.partition("=")[0]:
            raise ValueError("it has no name")
        yield HasLabel(value)
        # A name may hold "=" too.
        for equals in list(re.finditer("=", value))[:3]:
            yield HasLabel(value[: equals.start()], value[equals.end() :])


class ActivityId(JobTerm):
    """The job's id; or else, but never for control, the scheduler's id for it."""

    name = "ActivityId"

    def conditions(self, value: str) -> Iterator[Condition]:
        if not value:
            raise ValueError("it is empty")
        yield Equals("native_id", value)
        if re.fullmatch(r"[0-9]{1,18}", value):
            yield Equals("id", int(value))


class Parent(JobTerm):
    """The id of a sweep, whose members are then listed."""

    name = "Parent"

    def conditions(self, value: str) -> Iterator[Condition]:
        yield Equals("parent", _long(value))


class IdempotencyKey(JobTerm):
    """The key that you submitted the job with."""

    name = "IdempotencyKey"

    def conditions(self, value: str) -> Iterator[Condition]:
        if not value:
            raise ValueError("it is empty")
        yield HasKey(value)


class _Range(JobTerm):
    attributes: tuple[str, str]

    def text(self, element: Element) -> str:
        return "..".join(required_attribute(element, name) for name in self.attributes)

    def ends(
        self, value: str, read: Callable[[str, bool], float]
    ) -> tuple[float | None, float | None]:
        first, dots, last = (part.strip() for part in value.partition(".."))
        if not (dots and (first or last)):
            raise ValueError(f"{value!r:.60} is not FIRST..LAST, FIRST.. or ..LAST")
        low, high = read(first, False) if first else None, read(last, True) if last else None
        if low is not None and high is not None and low > high:
            raise ValueError(f"the range is reversed: {first:.40} comes after {last:.40}")
        return low, high


class ActivityIdRange(_Range):
    """FIRST..LAST, with both included. Either may be left out."""

    name, attributes = "ActivityIdRange", ("start", "end")

    def conditions(self, value: str) -> Iterator[Condition]:
        yield Between("id", *self.ends(value, lambda text, _: _long(text)))


def _long(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", text) or abs(int(text)) > _LONGEST + text.count("-"):
        raise ValueError(f"{text!r:.40} is not a whole number of 64 bits")
    return int(text)


class DateTimeRange(_Range):
    """When the job was submitted: FROM..UNTIL, each an ISO date or an age such as 2h."""

    name, attributes = "DateTimeRange", ("from", "until")

    def conditions(self, value: str) -> Iterator[Condition]:
        now = time.time()
        yield Between("created_at", *self.ends(value, partial(_moment, now)))


def _moment(now: float, text: str, is_last: bool) -> float:
    try:
        if text[-1].lower() in "dhms":
            return now - parse_duration(text)
        if day := re.fullmatch(r"(\d{4}-?\d\d-?\d\d)(Z|[+-][\d:]+)?", text):  # all of it counts
            text = f"{day[1]}T{'23:59:59.999999' if is_last else '00:00:00'}{day[2] or ''}"
        # XML Schema has an hour 24, for the end of a day.
        plain, late = re.subn(r"T24:00:00(?:\.0+)?(?![.\d])", "T00:00:00", text)
        moment = datetime.fromisoformat(plain) + timedelta(days=late)
    except ValueError:
        raise ValueError(
            f"{text!r:.60} is neither a date, as 2026-01-31T12:00:00Z, nor an age, as 2h"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
