"""Conditions on jobs. A filter term says what it means in these, and the store makes them SQL."""

from collections.abc import Callable

from attrs import field, frozen

_TEXTS = (
    *("owner", "account", "backend", "name", "project", "queue", "native_id"),
    *("state", "substate", "outcome", "template_token"),
)
_NUMBERS = ("id", "parent", "exit_code", "created_at", "started_at", "ended_at")


def _one_of(fields: tuple[str, ...]) -> Callable[[object, object, str], None]:
    def check(condition: object, _: object, name: str) -> None:
        # Not ValueError, by which a filter term blames the user's value.
        if name not in fields:
            kind = type(condition).__name__
            raise TypeError(f"{kind} cannot test {name!r:.80}, but only {', '.join(fields)}")

    return check


@frozen
class Equals:
    """One of `JobInfo`'s plain fields has this value."""

    name: str = field(validator=_one_of((*_TEXTS, *_NUMBERS)))
    value: str | float


@frozen
class Between:
    """One of `JobInfo`'s numbers, or its times as Unix seconds, is from `low` to `high`.

    Both ends are included, and None leaves an end open.
    """

    name: str = field(validator=_one_of(_NUMBERS))
    low: float | None
    high: float | None


@frozen
class HasLabel:
    """The job has this label, with this value unless that is None."""

    name: str
    value: str | None = None


@frozen
class HasKey:
    """The job was submitted with this idempotency key, by this owner."""

    key: str
    owner: str | None = None
    """A filter term leaves it out, as the service puts in the caller's name."""


Condition = Equals | Between | HasLabel | HasKey
