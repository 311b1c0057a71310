"""From an admitted job to the rows that stand for it."""

import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from besgate.hookspecs import StateModel
from besgate.model import Job, Phase, Resources, State, Trait, clock, codec, paths
from besgate.model.job import DEPENDENCY_FIELDS, SECRET_FIELDS
from besgate.model.staging import redacted
from besgate.service.access.callers import Caller
from besgate.service.submit.admission import AdmittedJob
from besgate.store import Block, Description, JobRecord
from besgate.store.bes_states import first_status
from besgate.store.records import NEW_ID, agreed

_JOBS_PER_BATCH = 1000
_NUMBER = re.compile(r"\b[0-9]+")
_OF_THE_JOB_SCRIPT = attrgetter(*Job.fields_with(Trait.IN_JOB_SCRIPT))
_FIRST_PHASES = (Phase.WAITING, Phase.HELD, Phase.STAGING_IN, Phase.READY)


def secret_fields(job: Job) -> dict[str, Any]:
    return {name: value for name in SECRET_FIELDS if (value := getattr(job, name))}


def without_secrets(job: Job) -> Job:
    job = job.without_secret_fields()
    return attrs.evolve(job, staging=map(redacted, job.staging)) if job.staging else job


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
        "resources": codec.dump(admitted.counted, defaults=False),
        "array_key": group and _key((group, slots, script, *sorted(description.options.items()))),
        "line": _key((*user, _roughly(admitted.counted), *_options(admitted, description))),
    }


def _options(admitted: AdmittedJob, description: Description) -> list[str]:
    """Their names, and such values as a reservation's, which can decide when a job starts. Numbers
    are left out, as they are ids, amounts and times."""
    native = (option for options in admitted.job.native.values() for option in options.items())
    harmless = admitted.translation.harmless
    values = (f"{name}={_NUMBER.sub('', value)}" for name, value in native if name not in harmless)
    return sorted({*description.options, *values})


def _roughly(resources: Resources) -> str:
    """With amounts only to a factor of two, or a user's jobs could each be a line of its own."""
    asked = codec.dump(resources, defaults=False).items()
    return repr([(n, int(v).bit_length() if isinstance(v, int | float) else v) for n, v in asked])


@lru_cache(maxsize=16)
def _key(facts: tuple[object, ...]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


@frozen
class NewRow:
    """An admitted job, which lacks only its id."""

    admitted: AdmittedJob
    description: Description
    account: str
    root: Path
    reach: tuple[str, ...] | None


class RowMaker:
    """Makes the records. The store numbers them, and puts the first id where they have `NEW_ID`."""

    def __init__(self, model: StateModel, gated: bool) -> None:
        self._first_status = {phase: first_status(model, phase) for phase in _FIRST_PHASES}
        self._gated, self._run, self._made = gated, secrets.token_hex(6), itertools.count(1)

    def job(
        self, caller: Caller, row: NewRow, batch: str | None, more: Mapping[str, Any]
    ) -> JobRecord:
        """`batch` names the request, if that had many jobs. A batch's jobs can be one array, as
        can those that come close together on a backend that coalesces."""
        if row.admitted.coalesces:
            batch = f"{self._run}-{next(self._made) // _JOBS_PER_BATCH}"
        # A batch script would take the array for its own, and an array has one set of secrets.
        job = row.admitted.job
        is_alone = secret_fields(job) or (job.script and job.ignore_directives)
        group = None if is_alone else batch and f"{row.root}/batch-{batch}"
        home = f"{group}/{paths.MEMBERS}/{NEW_ID}" if group else _new_home(row)
        return self._record(caller, row, home, group, more)

    def sweep(
        self, caller: Caller, whole: Job, members: Sequence[NewRow], more: Mapping[str, Any]
    ) -> list[JobRecord]:
        """The sweep's own record comes first."""
        home, shared = _new_home(members[0]), {"parent": 0, "created_at": _now()}
        at_once, group = whole.max_concurrent or len(members), secrets.token_hex(8)
        records = [
            self._record(caller, row, paths.member_directory(home, n), group, shared, n > at_once)
            for n, row in enumerate(members, start=1)
        ]
        first = records[0]
        blocks = first.blocks & ~(Block.STAGE_IN | Block.ACTIVATION)
        status = self._first_status[Phase.HELD if whole.hold else Phase.WAITING]
        own = attrs.evolve(
            first,
            **more,
            parent=None,
            members={State.PENDING.value: len(records)},
            name=whole.name,
            labels=dict(whole.labels),
            project=agreed(job.project for job in records),
            queue=agreed(job.queue for job in records),
            array_key=None,
            takes_turns=at_once < len(members),
            home=home,
            directory=_directory_of_sweep(home, records),
            has_staging=False,
            stages_out=False,
            blocks=blocks,
            phase=Phase.WAITING,
            substate=status.substate,
        )
        return [own, *records]

    def _record(
        self,
        caller: Caller,
        row: NewRow,
        home: str,
        group: str | None,
        more: Mapping[str, Any],
        awaits_turn: bool = False,
    ) -> JobRecord:
        job, is_ours = row.admitted.job, not row.admitted.forwarded
        # A member is given its sweep's uploads as it starts, and is tidied up like a staged job.
        staged = is_ours and (bool(job.staging) or (job.await_uploads and "parent" not in more))
        directory = paths.working_directory(home, job) if is_ours else ""  # the far side will say
        awaited = {
            Block.UPLOADS: job.await_uploads,
            Block.RELEASE: job.hold,
            Block.DEPENDENCIES: any(getattr(job, name) for name in DEPENDENCY_FIELDS),
            Block.TURN: awaits_turn,
            Block.STAGE_IN: staged,
            Block.ACTIVATION: self._gated,
        }
        blocks = Block(sum(block for block, applies in awaited.items() if applies))
        phase = blocks.phase if blocks else Phase.READY
        status = self._first_status[Phase.HELD if job.hold else phase]
        return JobRecord(
            id=0,
            owner=caller.name,
            account=row.account,
            reach=row.reach,
            template_token=caller.template_token,
            identity=None if caller.proven_name == caller.name else caller.proven_name,
            backend=row.admitted.backend,
            name=job.name,
            labels=dict(job.labels),
            rerunnable=job.rerunnable,
            home=home,
            directory=directory,
            has_staging=staged or (is_ours and job.await_uploads),
            stages_out=is_ours and any(entry.target or entry.delete for entry in job.staging),
            blocks=blocks,
            phase=phase,
            state=status.state,
            substate=status.substate,
            reason=blocks.reason if blocks else None,
            **columns(row.admitted, row.description, group, (caller.name, row.account)),
            **{"created_at": _now(), **more},
        )


def _now() -> float:
    return round(clock.latest(), 3)  # as it is shown, so that a filter finds it


def _new_home(row: NewRow) -> str:
    # Ids start again if the state is ever replaced, and old claims must not apply then.
    return f"{row.root}/{NEW_ID}-{secrets.token_hex(4)}"


def _directory_of_sweep(home: str, members: Sequence[JobRecord]) -> str:
    """Where all of its members run, if that is one place; or else where their uploads go."""
    first = members[0].directory
    is_shared = not first.startswith(f"{home}/") and all(job.directory == first for job in members)
    return first if is_shared else f"{home}/work"
