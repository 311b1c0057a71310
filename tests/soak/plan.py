"""What a run does, all from its seed: rounds of requests, and the faults that fall on each."""

import itertools
import random
from dataclasses import dataclass

ACCOUNTS = ("bg-ann", "bg-ben", "bg-cy")
LONGEST_JOB = 10

# One of each list falls on a round, so that they overlap. They name methods of `Faults`.
OURS = (
    *("kill_front", "kill_engine", "kill_launcher", "kill_workers", "kill_everything"),
    *("stop_service", "restart_database", "fill_disk", "restore", "jump_clock"),
)
THEIRS = (
    *("stop_scheduler", "freeze_scheduler", "crash_scheduler", "fail_receiver"),
    *("kill_workers", "kill_engine", "freeze_engine", "nothing"),
    *("fill_jobs_disk", "make_jobs_disk_read_only", "take_jobs_disk_away"),
)

_STAGED_PER_ROUND = 2  # each costs two processes of Python


@dataclass(frozen=True)
class Task:
    mark: str
    status: int
    seconds: float

    @property
    def argument(self):
        return f"{self.mark} {self.status} {self.seconds}"


@dataclass(frozen=True)
class Request:
    kind: str
    """sweep, bulk, single; or, of one job each: staged, cancelled, held, dependent, keyless."""
    account: str
    tasks: tuple[Task, ...]
    delay: float
    """From the start of its round."""


@dataclass(frozen=True)
class Fault:
    name: str
    delay: float
    seconds: float
    seed: int


@dataclass(frozen=True)
class Round:
    requests: tuple[Request, ...]
    faults: tuple[Fault, ...]


def rounds(seed, jobs, count, faults=(OURS, THEIRS)):
    dice = random.Random(seed)
    decks = [_deck(dice, names) for names in faults]
    tasks = (_task(dice, number) for number in itertools.count())
    sizes = [jobs // count + (index < jobs % count) for index in range(count)]
    return [
        Round(
            tuple(_requests(dice, list(itertools.islice(tasks, size)))),
            tuple(
                Fault(next(deck), dice.uniform(0, 1), dice.uniform(1, 4), dice.getrandbits(32))
                for deck in decks
            ),
        )
        for size in sizes
    ]


def _deck(dice, names):
    """Every fault comes once before any comes again."""
    while True:
        yield from dice.sample(names, len(names))


def _task(dice, number):
    status = dice.choice([0] * 6 + [dice.randint(1, 125)])
    # The longest outlast the grace period, and a restore.
    return Task(f"m{number}", status, dice.choice([0] * 24 + [1, 3] * 4 + [LONGEST_JOB]))


def _requests(dice, tasks):
    staged = ["staged"] * min(_STAGED_PER_ROUND, 1 + len(tasks) // 50)
    alone = [*staged, "cancelled", "held", "dependent", "keyless", *["single"] * (len(tasks) // 12)]
    while tasks:
        kind = alone.pop(0) if alone else dice.choice(["sweep", "bulk"])
        size = dice.randint(3, 60) if kind in ("sweep", "bulk") else 1
        own, tasks = tasks[:size], tasks[size:]
        yield Request(kind, dice.choice(ACCOUNTS), tuple(own), dice.uniform(0, 3))
