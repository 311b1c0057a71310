"""From an admitted job to the rows that stand for it."""

import hashlib
import itertools
import random
import re
import secrets
from collections.abc import Iterator
from functools import cache, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
from attrs import define, frozen
from msgspec import structs

from besgate.hookspecs import StateModel
from besgate.jsdl import Reading
from besgate.model import Job, Phase, State, Trait, clock, codec, paths
from besgate.model.job import DEPENDENCY_FIELDS, PATH_FIELDS, SECRET_FIELDS
from besgate.model.staging import redacted
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.service.submit.admission import AdmittedJob
from besgate.store import Block, Description, JobRecord, NewJob, SecretKey
from besgate.store.bes_states import first_status
from besgate.store.records import NEW_ID, agreed

if TYPE_CHECKING:
    from besgate.service.submit.sweeps import Members

_JOBS_PER_BATCH = 1000
_TURN = int(Block.TURN)
_NUMBER = re.compile(r"\b[0-9]+")
_OF_THE_JOB_SCRIPT = attrgetter(*Job.fields_with(Trait.IN_JOB_SCRIPT))
_HOME = "/\x02"
"""In a row's directory, stands for the home of each job that shares it."""

OwnValues = dict[str, Any]
"""The fields in which a job differs from the one whose admission or row it shares."""


def differences(old: Job, new: Job) -> OwnValues:
    usual = vars(old)
    return {n: v for n, v in vars(new).items() if v is not usual[n] and v != usual[n]}


def secret_fields(job: Job) -> dict[str, Any]:
    return {name: value for name in SECRET_FIELDS if (value := getattr(job, name))}


def has_credentials(job: Job) -> bool:
    return any(redacted(entry) != entry for entry in job.staging)


def without_secrets(job: Job) -> Job:
    job = job.without_secret_fields()
    return job.changed(staging=map(redacted, job.staging)) if job.staging else job


def describe(admitted: AdmittedJob, **more: Any) -> Description:
    """What the engine needs to submit the job. `more` has further fields of the description."""
    return Description(
        job=codec.dump(without_secrets(admitted.job), defaults=False),
        options=dict(admitted.translation.options),
        launch=codec.dump(admitted.launch, defaults=False),
        **more,
    )


def columns(
    admitted: AdmittedJob, description: Description, group: str | None, user: tuple[str, str]
) -> dict[str, Any]:
    """The fields of a record that follow from the job's resources. Jobs can be one array if they
    are of one group, and would have the same options and job script. `user` is the job's owner and
    account."""
    resources, slots = admitted.job.resources, admitted.translation.slots or 1
    job = admitted.job
    script = *_OF_THE_JOB_SCRIPT(job), job.warning_time and resources.wall_time
    return {
        "project": resources.project,
        "queue": resources.queue,
        "slots": slots,
        "priority": resources.priority or 0,
        "resources": (counted := codec.dump(admitted.counted, defaults=False)),
        "array_key": group and _key((group, slots, script, *sorted(description.options.items()))),
        "line": _key((*user, *_roughly(counted), *_options(admitted, description))),
    }


def _options(admitted: AdmittedJob, description: Description) -> list[str]:
    """Their names, and such values as a reservation's, which can decide when a job starts. Numbers
    are left out, as they are ids, amounts and times."""
    native = (option for options in admitted.job.native.values() for option in options.items())
    harmless = admitted.translation.harmless
    values = (f"{name}={_NUMBER.sub('', value)}" for name, value in native if name not in harmless)
    return sorted({*description.options, *values})


def _roughly(resources: dict[str, Any]) -> Iterator[str]:
    """With amounts only to a factor of two, or a user's jobs could each be a line of its own."""
    return (f"{n}={v.bit_length() if isinstance(v, int) else v}" for n, v in resources.items())


@lru_cache(maxsize=16)
def _key(facts: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@frozen
class NewRow:
    """What is stored of an admitted job, as far as that holds for the jobs that are like it."""

    job: Job
    record: JobRecord
    description: Description
    root: Path
    admitted: AdmittedJob

    def job_with(self, own: OwnValues) -> Job:
        """The values were checked as part of the job that they came from."""
        job = object.__new__(Job)
        object.__setattr__(job, "__dict__", vars(self.job) | own)
        return job

    def serves_for(self, other: "NewRow") -> bool:
        """Whether the other differs only in what `RowMaker` takes from a job's own values."""
        ours = {"name": self.record.name, "labels": self.record.labels}
        record = other.record.changed(**ours, directory=self.record.directory)
        description = attrs.evolve(other.description, job=self.description.job)
        return (record, description) == (self.record, self.description)


@define
class SharedAdmission:
    """A job's admission, which holds for others that differ only in values that no hook reads."""

    request: Reading
    admitted: AdmittedJob
    login: Login
    confinement: str | None
    """Why its submitter has no shell on that account, if so."""
    unread: frozenset[str] | None
    """See `Admission.unread_in`."""
    row: NewRow | None = None

    def own_values(self, other: Reading) -> OwnValues | None:
        """None if it needs an admission of its own."""
        asked = self.request
        if self.unread is None or other.refusal or other.is_jsdl != asked.is_jsdl:
            return None
        own = differences(asked.job, other.job)
        for name, value in own.items():
            if not (value and name in self.unread) or (name in PATH_FIELDS and value[0] == "~"):
                return None
        return own if other.posix == asked.posix else None


class RowMaker:
    """Makes the records. The store numbers them, and puts the first id where they have `NEW_ID`."""

    def __init__(self, model: StateModel, gated: bool, secret_key: SecretKey) -> None:
        self._model, self._secret_key = model, secret_key
        self._gated, self._run, self._made = gated, secrets.token_hex(6), itertools.count(1)
        self._waiting = cache(self._status)

    def _status(self, awaited: int) -> dict[str, Any]:
        """The fields of a new record with these blocks."""
        phase = (blocks := Block(awaited)).phase
        status = first_status(self._model, Phase.HELD if Block.RELEASE in blocks else phase)
        shown = {"state": status.state, "substate": status.substate, "reason": blocks.reason}
        return {"blocks": blocks, "phase": phase, **shown}

    def row(
        self, caller: Caller, shared: SharedAdmission, root: Path, is_member: bool, **more: Any
    ) -> NewRow:
        """`more` has the account and the reach."""
        admitted, job, is_ours = shared.admitted, shared.admitted.job, not shared.admitted.forwarded
        description = describe(admitted, posix=shared.request.posix)
        # A member is given its sweep's uploads as it starts, and is tidied up like a staged job.
        staged = is_ours and (bool(job.staging) or (job.await_uploads and not is_member))
        awaited = (
            (Block.UPLOADS, job.await_uploads),
            (Block.RELEASE, job.hold),
            (Block.DEPENDENCIES, any(getattr(job, name) for name in DEPENDENCY_FIELDS)),
            (Block.STAGE_IN, staged),
            (Block.ACTIVATION, self._gated),
        )
        record = JobRecord(
            id=0,
            owner=caller.name,
            template_token=caller.template_token,
            identity=None if caller.proven_name == caller.name else caller.proven_name,
            backend=admitted.backend,
            name=job.name,
            labels=dict(job.labels),
            rerunnable=job.rerunnable,
            home=_HOME,
            directory=paths.working_directory(_HOME, job) if is_ours else "",  # the far side's
            has_staging=staged or (is_ours and job.await_uploads),
            stages_out=is_ours and any(entry.target or entry.delete for entry in job.staging),
            created_at=0,
            **self._waiting(sum(block for block, applies in awaited if applies)),
            **columns(admitted, description, _HOME, (caller.name, more["account"])),
            **more,
        )
        return NewRow(job, record, description, root, admitted)

    def job(self, row: NewRow, own: OwnValues, batch: str | None, **more: Any) -> NewJob:
        """`batch` names the request, if that had many jobs. A batch's jobs can be one array, as
        can those that come close together on a backend that coalesces."""
        if row.admitted.coalesces:
            batch = f"{self._run}-{next(self._made) // _JOBS_PER_BATCH}"
        # A batch script would take the array for its own, and an array has one set of secrets.
        is_alone = secret_fields(row.job) or (row.job.script and row.job.ignore_directives)
        group = None if is_alone else batch and f"{row.root}/batch-{batch}"
        home = f"{group}/{paths.MEMBERS}/{NEW_ID}" if group else _new_home(row)
        return self._new(row, own, home, group, {"created_at": _now(), **more})

    def sweep(
        self, whole: Job, members: "Members", **more: Any
    ) -> tuple[JobRecord, Iterator[NewJob]]:
        """Its own record, and its members."""
        rows, is_scattered = members.rows, "working_directory" in members.varied
        home, shared = _new_home(rows[0]), {"created_at": _now()}
        at_once, group = whole.max_concurrent or len(rows), secrets.token_hex(8)

        def member(number: int, row: NewRow, own: OwnValues) -> NewJob:
            turn = self._waiting(int(row.record.blocks) | _TURN) if number > at_once else {}
            return self._new(row, own, paths.member_directory(home, number), group, shared | turn)

        records = {id(row): row.record for row in rows}.values()
        status = first_status(self._model, Phase.HELD if whole.hold else Phase.WAITING)
        blocks = rows[0].record.blocks & ~(Block.STAGE_IN | Block.ACTIVATION)
        directory = None if is_scattered else agreed(job.directory for job in records)
        is_shared = directory is not None and not directory.startswith(f"{_HOME}/")
        own = rows[0].record.changed(
            **more | shared,
            members={State.PENDING.value: len(rows)},
            name=whole.name,
            labels=dict(whole.labels),
            project=agreed(job.project for job in records),
            queue=agreed(job.queue for job in records),
            array_key=None,
            takes_turns=at_once < len(rows),
            home=home,
            # Where all of its members run, if that is one place; or else where their uploads go.
            directory=directory if is_shared else f"{home}/work",
            has_staging=False,
            stages_out=False,
            blocks=blocks,
            phase=Phase.WAITING,
            substate=status.substate,
        )
        return own, map(member, itertools.count(1), rows, members.own_values())

    def _new(
        self, row: NewRow, own: OwnValues, home: str, group: str | None, more: dict[str, Any]
    ) -> NewJob:
        record, sealed, job = row.record, None, row.job
        directory = record.directory.replace(_HOME, home)
        if own.keys() & {"working_directory", "staging"}:
            job = row.job_with(own)
            directory = directory and paths.working_directory(home, job)
        if job.staging and has_credentials(job):
            sealed = self._secret_key.seal(job.staging)
            own = own | {"staging": tuple(map(redacted, job.staging))}
        record = structs.replace(
            record,
            name=own.get("name", job.name),
            labels=own.get("labels", job.labels),
            home=home,
            directory=directory,
            array_key=group and _key((group, record.array_key)),
            **more,
        )
        fields = codec.dump(own, defaults=False)
        return NewJob(record=record, description=row.description, own=fields, sealed=sealed)


def _now() -> float:
    return round(clock.latest(), 3)  # as it is shown, so that a filter finds it


def _new_home(row: NewRow) -> str:
    # Ids start again if the state is ever replaced, and old claims must not apply then.
    return f"{row.root}/{NEW_ID}-{random.getrandbits(32):08x}"
