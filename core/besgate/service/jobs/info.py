"""What a client is shown of a job's record."""

from datetime import UTC, datetime

from besgate.engine import by_state, usage_so_far
from besgate.model import JobInfo, Outcome, Phase, Usage
from besgate.store import IN_FLIGHT, PURGED, Block, JobRecord


def job_info(record: JobRecord) -> JobInfo:
    return JobInfo(
        id=record.id,
        name=record.name,
        state=record.state,
        substate=record.substate,
        outcome=record.outcome and record.outcome.value,
        exit_code=record.exit_code,
        reason=record.reason,
        owner=record.owner,
        account=record.account,
        project=record.project,
        backend=record.backend,
        native_id=record.native_id,
        queue=record.queue,
        hosts=record.hosts,
        directory=record.directory,
        parent=record.parent,
        members=by_state(record.members) if record.members else None,
        labels=record.labels,
        attempts=record.attempt,
        waits_for=_awaited(record),
        notices=record.notices,
        cancel_requested=record.stop is Outcome.CANCELLED,
        usage=_usage(record),
        created_at=datetime.fromtimestamp(record.created_at, UTC),
        started_at=_moment(record.started_at),
        ended_at=_moment(record.ended_at),
        expires_at=_moment(record.ended_at if record.expires_at == PURGED else record.expires_at),
        removes_results=record.removes_results,
        linked_by=record.linked_by,
    )


def _usage(record: JobRecord) -> Usage | None:
    used, began, ended = record.usage, record.started_at, record.ended_at
    if record.earlier_usage:
        used = usage_so_far(record, ended - began if began and ended else None)
    return Usage(**{name: n for name, n in used.items() if name != "core_time"}) if used else None


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _awaited(record: JobRecord) -> tuple[str, ...]:
    if record.phase in IN_FLIGHT:
        return ("release",) if record.phase is Phase.HELD else ()
    if not record.blocks:
        return ()
    if record.blocks == Block.ACTIVATION:  # which comes last
        return ("activation",)
    named = record.blocks & ~(Block.STAGE_IN | Block.ACTIVATION)
    return tuple(str(block.name).lower() for block in named)
