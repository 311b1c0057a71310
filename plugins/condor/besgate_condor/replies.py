"""What HTCondor's commands print, as values. Pure functions."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from besgate.backend import (
    BackendError,
    CommandOutput,
    Deferred,
    Rejected,
    Report,
    Unavailable,
    submitted_id,
    tag_of,
)
from besgate.model import Node, Outcome, Phase, Usage

Ad = Mapping[str, Any]

JOB_ATTRIBUTES = (
    *("ClusterId", "ProcId", "JobStatus", "LastJobStatus"),
    *("BesgateTag", "BesgateIndex", "BesgateSeconds", "BesgateKiB"),
    *("RemoteHost", "LastRemoteHost", "LastRejMatchReason", "HoldReason", "HoldReasonCode"),
    *("RemoveReason", "ExitBySignal", "ExitCode", "ExitSignal", "JobCurrentStartDate"),
    *("EnteredCurrentStatus", "RemoteWallClockTime", "ShadowBday", "RemoteUserCpu", "RemoteSysCpu"),
    *("CpusProvisioned", "ResidentSetSize", "DiskUsage", "BytesSent", "BytesRecvd"),
)
SLOT_ATTRIBUTES = (
    *("Machine", "State", "Cpus", "Memory", "TotalCpus", "TotalMemory", "TotalDisk", "TotalGPUs"),
    *("TotalLoadAvg", "OpSys", "Arch", "UtsnameRelease"),
)

_KIB = 1024
# The first that matches decides. Whatever matches none may have been submitted all the same.
_SUBMIT_ERRORS: tuple[tuple[type[BackendError], str], ...] = (
    (Unavailable, r"Can't find address|Failed to connect to|Neither the environment variable"),
    (Deferred, r"MAX_JOBS_(?:PER_OWNER|SUBMITTED)"),
    (Rejected, r"Parse error|[Ii]nvalid|No such (?:file|directory)|Can't open|must (?:eval|be)"),
    (Rejected, r"[Ss]ubmit requirement|not allowed|[Dd]enied|Failed to set|Cannot change"),
    (Rejected, r"MAX_JOBS_PER_SUBMISSION"),
)
_IDLE, _RUNNING, _REMOVED, _COMPLETED, _HELD, _SENDING_OUTPUT, _SUSPENDED = range(1, 8)
_LIVE = {
    _IDLE: Phase.QUEUED,
    _RUNNING: Phase.EXECUTING,
    _HELD: Phase.HELD,
    _SENDING_OUTPUT: Phase.EXECUTING,
    _SUSPENDED: Phase.SUSPENDED,
}
# HTCondor holds a job that has failed. With other codes, a person or a policy may release it.
_FAILED_HOLDS = {
    **dict.fromkeys(range(6, 15), Outcome.START_FAILURE),
    **dict.fromkeys((12, 13, 32, 33), Outcome.STAGING),  # a transfer failed, or was too large
    34: Outcome.OUT_OF_MEMORY,
    **dict.fromkeys((46, 47), Outcome.TIME_LIMIT),
}


def job_id(submit: CommandOutput, options: Mapping[str, str]) -> str:
    return submitted_id(submit, r"(\d+)\.0 - \d+\.\d+", _SUBMIT_ERRORS, options)


def _ads(text: str) -> list[Ad]:
    """With no ads there is no output at all. A site's notices may stand around them."""
    if not (start := re.search(r"^\[", text, re.MULTILINE)):
        if text.strip():
            raise BackendError(f"HTCondor did not answer in JSON: {text.strip()[:200]}")
        return []
    try:
        ads = list(json.JSONDecoder(strict=False).raw_decode(text, start.start())[0])
    except (ValueError, RecursionError) as error:
        raise BackendError(f"HTCondor's answer is not complete JSON: {error}") from None
    if not all(isinstance(ad, dict) for ad in ads):
        raise BackendError("HTCondor's answer is not a list of ads")
    return ads


def _number(ad: Ad, name: str) -> float:
    """An attribute may be absent, or be an expression."""
    value: float = ad.get(name, 0)
    return value if type(value) in (int, float) and abs(value) < 2**63 else 0


def _text(ad: Ad, name: str) -> str:
    """Anyone can put anything into a job's ad, and it must not spoil everyone's poll."""
    return value.strip() if isinstance(value := ad.get(name), str) else ""


def job_reports(text: str) -> Iterator[Report]:
    for ad in _ads(text):
        status, outcome, reason = int(_number(ad, "JobStatus")), None, None
        if status == _COMPLETED:
            outcome, reason = _completion(ad)
        elif status == _REMOVED and "RemoteHost" not in ad:  # until then it is being killed
            outcome, reason = _removal(ad)
        elif status == _HELD:
            outcome = _FAILED_HOLDS.get(int(_number(ad, "HoldReasonCode")))
            reason = _text(ad, "HoldReason") or None
        elif status == _IDLE:
            reason = _text(ad, "LastRejMatchReason") or None
        slot = _text(ad, "RemoteHost") or _text(ad, "LastRemoteHost" if outcome else "")
        cluster, index = str(ad.get("ClusterId", "")), int(_number(ad, "BesgateIndex"))
        yield Report(
            tag=tag_of(_text(ad, "BesgateTag"), index or None),
            native_id=f"{cluster}.{ad.get('ProcId')}" if index else cluster,
            phase=Phase.DONE if outcome else _LIVE.get(status),
            outcome=outcome,
            reason=reason,
            hosts=(slot.rpartition("@")[2],) if slot else (),
            usage=_usage(ad) if outcome and slot else None,
            lingers=bool(outcome) and status == _HELD,
        )


def _completion(ad: Ad) -> tuple[Outcome, str | None]:
    if ad.get("ExitBySignal"):
        signal = ad.get("ExitSignal")
        return Outcome.SIGNAL, f"HTCondor says that the job was killed by signal {signal}"
    return Outcome.SUCCEEDED if ad.get("ExitCode") == 0 else Outcome.EXIT_NONZERO, None


def _removal(ad: Ad) -> tuple[Outcome, str]:
    """The reason quotes all of the filter's `periodic_remove`, whichever clause was true."""
    said = _text(ad, "RemoveReason") or "the job was removed"
    if "job attribute PeriodicRemove" not in said:
        return Outcome.CANCELLED, f"HTCondor says: {said}"
    if 0 < _number(ad, "BesgateKiB") < _number(ad, "ResidentSetSize"):
        return Outcome.OUT_OF_MEMORY, "HTCondor removed the job for using too much memory"
    elapsed = _number(ad, "EnteredCurrentStatus") - _number(ad, "JobCurrentStartDate")
    if 0 < _number(ad, "BesgateSeconds") <= elapsed and ad.get("LastJobStatus") != _IDLE:
        return Outcome.TIME_LIMIT, "HTCondor removed the job at its wall time"
    return Outcome.PREEMPTED, "HTCondor took the job off its node, and it is not rerunnable"


def _wall_time(ad: Ad) -> float:
    """HTCondor adds the last run when its shadow exits, which can be after the job has ended."""
    shadow_start = _number(ad, "ShadowBday")
    last_run = _number(ad, "EnteredCurrentStatus") - shadow_start if shadow_start else 0
    return _number(ad, "RemoteWallClockTime") + max(last_run, 0)


def _usage(ad: Ad) -> Usage:
    return Usage(
        wall_time=_wall_time(ad),
        cpu_time=_number(ad, "RemoteUserCpu") + _number(ad, "RemoteSysCpu"),
        cpus=int(_number(ad, "CpusProvisioned")) or None,
        max_memory=int(_number(ad, "ResidentSetSize")) * _KIB or None,
        disk=int(_number(ad, "DiskUsage")) * _KIB or None,
        network=int(_number(ad, "BytesSent") + _number(ad, "BytesRecvd")) or None,
    )


def nodes(text: str) -> Iterator[Node]:
    """`condor_status` lists slots, each of which repeats its machine's totals."""
    machines: dict[str, list[Ad]] = {}
    for slot in _ads(text):
        machines.setdefault(_text(slot, "Machine"), []).append(slot)
    for name, slots in machines.items():
        first, states = slots[0], {str(slot.get("State")) for slot in slots}
        claimed = [slot for slot in slots if slot.get("State") in ("Claimed", "Preempting")]
        machine = _text(first, "Arch")
        yield Node(
            name=name,
            online=bool(states - {"Owner", "Drained"}),
            state=",".join(sorted(states)),
            cpus=int(_number(first, "TotalCpus")),
            cpus_used=int(sum(_number(slot, "Cpus") for slot in claimed)),
            load=_number(first, "TotalLoadAvg") if "TotalLoadAvg" in first else None,
            memory=int(_number(first, "TotalMemory")) * _KIB * _KIB,
            memory_used=int(sum(_number(slot, "Memory") for slot in claimed)) * _KIB * _KIB,
            disk=int(_number(first, "TotalDisk")) * _KIB or None,
            gpus=int(_number(first, "TotalGPUs")),
            operating_system=_text(first, "OpSys") or None,
            operating_system_version=_text(first, "UtsnameRelease") or None,
            architecture="i686" if machine == "INTEL" else machine or None,
        )
