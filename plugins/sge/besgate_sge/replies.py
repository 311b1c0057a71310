"""What Grid Engine's commands print, and its accounting file, as values. Pure functions."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen
from lxml import etree

from besgate.backend import (
    BackendError,
    CommandOutput,
    Deferred,
    Rejected,
    Report,
    Unavailable,
    read_count,
    read_number,
    read_seconds,
    read_size,
    submitted_id,
    tag_of,
)
from besgate.model import Node, Outcome, Phase, Queue, Usage

# The first that matches decides. Whatever matches none may have been submitted all the same.
SUBMIT_ERRORS: tuple[tuple[type[BackendError], str], ...] = (
    (Unavailable, r"Connection refused|unable to contact qmaster|can't find connection"),
    (Unavailable, r"Please set the environment variable|cell directory|no submit host"),
    (Deferred, r"[Oo]nly \d+ jobs are allowed"),
    (Rejected, r"[Rr]ejected|unknown (?:resource|queue)|can't resolve hostname|not allowed"),
    (Rejected, r"invalid option|[Dd]enied|does not exist|no suitable|[Ii]nvalid|ERROR!|[Ww]rong"),
    (Rejected, r"Parse error|non requestable|no access|is not a valid|attribute \S+ is not"),
)
# A state is a set of letters, of which the first in this order decides.
_PHASES = {
    **dict.fromkeys("sST", Phase.SUSPENDED),
    **dict.fromkeys("rt", Phase.EXECUTING),
    "h": Phase.HELD,
    **dict.fromkeys("qw", Phase.QUEUED),
}
_AT_A_LIMIT, _AFTER_THE_START = 37, {12, 17, 100}
_BACK_IN_THE_QUEUE = {24, 25, 30}  # migrated; rescheduled, as by exit 99; parked by exit 100
# Where the colon-separated form has the fields that sge_accounting(5) names.
_COLUMNS = {
    "qname": 0,
    "hostname": 1,
    "job_name": 4,
    "job_number": 5,
    "failed": 11,
    "exit_status": 12,
    "ru_wallclock": 13,
    "ru_maxrss": 16,
    "slots": 34,
    "task_number": 35,
    "cpu": 36,
    "category": 39,
    "pe_taskid": 41,
}
_OUT_OF_SERVICE = "dDuEco"


@frozen
class Reasons:
    errors: Mapping[str, str]
    """Why each task is parked, by its number. A job that is no array is task 1."""
    waiting: str | None


def is_parked_by_itself(reason: str) -> bool:
    return bool(re.search(r"exit_status of job\b.* = 100$", reason))


def job_id(qsub: CommandOutput, options: Mapping[str, str]) -> str:
    return submitted_id(qsub, r"(\d+)(?:\.\d+-\d+:\d+)?", SUBMIT_ERRORS, options)


def job_number(native_id: str) -> str:
    return native_id.partition(".")[0]


def _native_id(number: str, task: str) -> str:
    return f"{number}.{task}" if task else number


def _tag(name: str, architecture: str, task: str) -> str:
    """It ends either the job's soft request for an architecture, or its name."""
    found = re.search(r"\|(bg[0-9a-z]+)$", architecture)
    return tag_of(found[1] if found else name, task)


def document(text: str) -> etree._Element:
    """A site's notices may stand around it."""
    body = text[max(text.find("<?xml"), 0) : text.rfind(">") + 1]
    # Other people's jobs are listed too, and no name of theirs may spoil the list.
    body = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", body)
    try:
        return etree.fromstring(body.encode(), etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError as error:
        raise BackendError(f"Grid Engine's answer is not complete XML: {error}") from None


def queue_reports(text: str) -> Iterator[Report]:
    """`qstat -r -g dt` has an entry for each slot of each task."""
    jobs: dict[tuple[str, str], list[etree._Element]] = {}
    for entry in document(text).iter("job_list"):
        key = entry.findtext("JB_job_number", ""), entry.findtext("tasks", "")
        jobs.setdefault(key, []).append(entry)
    for (number, task), entries in jobs.items():
        state = entries[0].findtext("state", "")
        places = [entry.findtext("queue_name", "").partition("@") for entry in entries]
        parked = "E" in state
        phase = next((phase for letter, phase in _PHASES.items() if letter in state), None)
        wish = entries[0].findtext("soft_request[@name='arch']", "")
        yield Report(
            tag=_tag(entries[0].findtext("JB_name", ""), wish, task),
            native_id=_native_id(number, task),
            phase=Phase.DONE if parked else phase,
            outcome=Outcome.START_FAILURE if parked else None,
            reason="the job is held" if phase is Phase.HELD and not parked else None,
            queue=places[0][0] or None,
            hosts=tuple(dict.fromkeys(host for _, _, host in places if host)),
            lingers=parked,
        )


def hard_requests(text: str) -> dict[str, str] | None:
    """From `qstat -xml -j` of one job. None if some are only for its master or its other tasks."""
    job = document(text)
    # Open Cluster Scheduler has a set of requests for each scope, and 0 is the whole job.
    if any(scope.text != "0" for scope in job.iter("JRS_scope")):
        return None
    lists = job.iter("JB_hard_resource_list", "JRS_hard_resource_list")
    requests = (each for requests in lists for each in requests)
    return {each.findtext("CE_name", ""): each.findtext("CE_stringval", "") for each in requests}


def reasons(text: str) -> dict[str, Reasons]:
    """From `qstat -j`, by job number."""
    found = {}
    for number, body in re.findall(r"^job_number: +(\d+)$(.*?)(?=^=+$|\Z)", text, re.M | re.S):
        errors = re.findall(r"^error.reason +(\d+): +(?:.*?\]: )?(?:error: )?(.*)", body, re.M)
        waiting = re.search(r"^scheduling info: +((?!\(Collecting).*(?:\n +.*){0,2})", body, re.M)
        found[number] = Reasons(
            dict(errors), re.sub(r"\n +", "; ", waiting[1]) if waiting else None
        )
    return found


def accounting_reports(text: str) -> Iterator[Report]:
    """One for each run that has ended."""
    for line in text.split("\n")[:-1]:  # the last may be half written
        run = _json_record(line) if line.endswith("}") else _colon_record(line)
        if not run or run.get("pe_taskid", "NONE") != "NONE":  # one task of a parallel job
            continue
        failed, status = read_count(run.get("failed")) or 0, read_count(run.get("exit_status")) or 0
        if failed in _BACK_IN_THE_QUEUE:
            continue
        usage = Usage(
            wall_time=read_number(run.get("ru_wallclock")),
            cpu_time=read_number(run.get("cpu")),
            cpus=read_count(run.get("slots")),
            max_memory=read_size(run.get("ru_maxrss"), "k") or None,
        )
        outcome, reason = _ending(failed, status, usage, run.get("category", ""))
        task = run["task_number"] if read_count(run.get("task_number")) else ""
        wish = re.search(r"-soft -l (?:\S*,)?arch=([^\s,]*)", run.get("category", ""))
        yield Report(
            tag=_tag(run.get("job_name", ""), wish[1] if wish else "", task),
            native_id=_native_id(run.get("job_number", ""), task),
            phase=Phase.DONE,
            outcome=outcome,
            reason=reason,
            queue=run.get("qname"),
            hosts=(run["hostname"],) if "hostname" in run else (),
            usage=usage,
        )


def _colon_record(line: str) -> dict[str, str]:
    fields = line.split(":")
    return {name: fields[at] for name, at in _COLUMNS.items()} if len(fields) >= 43 else {}


def _json_record(line: str) -> dict[str, str]:
    """Open Cluster Scheduler's. It has the usage in groups, whose names differ by version."""
    try:
        record: dict[str, Any] = json.loads(line)
    except ValueError:  # the first line of a file's tail is cut short
        return {}
    for group in ("rusage", "usage", "eusage"):
        record |= record.get("usage", {}).get(group, {})
    return {
        name: f"{value:f}" if isinstance(value, float) else str(value)
        for name, value in record.items()
        if name in _COLUMNS
    }


def _ending(failed: int, status: int, usage: Usage, requests: str) -> tuple[Outcome, str]:
    if not failed:
        outcome = Outcome.EXIT_NONZERO if status else Outcome.SUCCEEDED
        return outcome, f"Grid Engine says that the job exited with status {status}"
    if failed == _AT_A_LIMIT:  # one code stands for h_rt, h_cpu and h_vmem
        limit = re.search(r"\bh_rt=(\d+)", requests)
        early = limit and (usage.wall_time or 0) < int(limit[1]) - 1
        if early and "h_vmem=" in requests and "h_cpu=" not in requests:
            return Outcome.OUT_OF_MEMORY, "Grid Engine ended the job at its h_vmem limit"
        return Outcome.TIME_LIMIT, "Grid Engine ended the job at its h_rt, h_cpu or h_vmem limit"
    if failed in _AFTER_THE_START:
        return Outcome.SIGNAL, f"Grid Engine says that the job was killed (exit status {status})"
    if usage.wall_time:
        return Outcome.NODE_FAILURE, f"Grid Engine lost the job on its node (failed {failed})"
    return Outcome.START_FAILURE, f"Grid Engine could not start the job (failed {failed})"


def nodes(text: str) -> list[Node]:
    return [_node(host) for host in document(text).iter("host") if host.get("name") != "global"]


def _node(host: etree._Element) -> Node:
    def values(parent: etree._Element, tag: str) -> dict[str, str]:
        return {v.get("name", ""): v.text for v in parent.iter(tag) if v.text and v.text != "-"}

    facts = values(host, "hostvalue")
    instances = {queue.get("name", ""): values(queue, "queuevalue") for queue in host.iter("queue")}
    states = [instance.get("state_string", "") for instance in instances.values()]
    slots = [read_count(instance.get("slots")) or 0 for instance in instances.values()]
    system, _, machine = facts.get("arch_string", "").partition("-")
    return Node(
        name=host.get("name", ""),
        online=any(not set(state) & set(_OUT_OF_SERVICE) for state in states),
        state="".join(sorted(set("".join(states)))) or None,
        cpus=max(slots, default=0) or read_count(facts.get("num_proc")),
        cpus_used=sum(read_count(i.get("slots_used")) or 0 for i in instances.values()),
        load=read_number(facts.get("load_avg")),
        memory=read_size(facts.get("mem_total")),
        memory_used=read_size(facts.get("mem_used")),
        operating_system="linux" if re.fullmatch(r"u?lx\d*", system) else system or None,
        architecture={"x86": "i686", "x64": "amd64"}.get(machine, machine or None),
        queues=tuple(instances),
    )


def queues(hosts: str, configurations: str) -> list[Queue]:
    """From `qhost -xml -q`, and `qconf -sq` of all the queues that it names."""
    members = nodes(hosts)
    limits = dict(re.findall(r"^qname +(\S+).*?^h_rt +([^\s,]+)", configurations, re.M | re.S))
    serving = {
        queue.get("name")
        for queue in document(hosts).iter("queue")
        if not set(queue.findtext("*[@name='state_string']", "")) & set(_OUT_OF_SERVICE)
    }
    return [
        Queue(
            name=name,
            open=name in serving,
            max_wall_time=read_seconds(limit),
            nodes=sum(name in node.queues for node in members),
        )
        for name, limit in limits.items()
    ]
