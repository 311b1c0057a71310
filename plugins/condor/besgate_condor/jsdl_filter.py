"""A job's requirements as commands of a submit file."""

import json
import re
from itertools import accumulate

from besgate.backend import Layout, NativeOptions, as_options, check_forms, check_licences, round_up
from besgate.hookspecs import NODE_REQUIREMENTS, Target, Translation, hookimpl, reads
from besgate.model import Job, Resources, UnsupportedFeature
from besgate_condor.reach import PLACES, check_self_contained
from besgate_condor.settings import CondorSettings

_KIB = 1024

_HONOURED = NODE_REQUIREMENTS | {
    *("project", "constraint", "wall_time", "exclusive", "native", "gpus_per_node", "gpu_type"),
    *("nodes", "tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task"),
    *("memory", "memory_per_node", "memory_per_cpu", "disk", "disk_per_node"),
    *("priority", "licences"),
}
# A "$" begins a macro, which can read the environment, and a last backslash joins two lines.
_TEXT = r"[^$\\]+"
_COMMANDS = (
    r"hold|priority|rank|nice_user|notification|notify_user|concurrency_limits|description"
    r"|accounting_group_user|deferral_time|(?:request|gpus)_[a-z_]+"
)
# A job's own attribute wins over the commands, so it may be none that they set, or that we read.
_OUR_ATTRIBUTES = (
    r"Besgate|Request|Require|Periodic|OnExit|Acc|Job|Num|Leave|Transfer|Should|Env|Arg|Cluster"
    r"|Proc|Remo[tv]e|Last|Hold|Exit|Entered|Resident|Concurrency|WhenTo|Want(?:IO|RemoteIO)"
    r"|(?:Cmd|Iwd|In|Out|Err|Owner|User|KillSig)$"
)
_NATIVE = NativeOptions(
    valued=rf"{_COMMANDS}|\+(?i:(?!{_OUR_ATTRIBUTES}))\w+", harmless="notification|notify_user"
)
# HTCondor has no limits of its own for these, and would start an evicted job again.
_OVERDUE = "JobStatus == 2 && time() - JobCurrentStartDate > BesgateSeconds"
_OVERGROWN = "JobStatus == 2 && ResidentSetSize > BesgateKiB"
_EVICTED = "JobStatus == 1 && NumJobStarts > 0"


@hookimpl
@reads("resources", "native", "rerunnable", *PLACES)
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if not isinstance(site := target.settings, CondorSettings):
        return None
    if not target.shares_files:
        check_self_contained(job)
    wanted = job.resources
    check_forms(wanted, project=r"\w[\w.-]*", gpu_type=r"\w[\w .-]*", constraint=_TEXT)
    layout = Layout.of(wanted)
    if (layout.nodes or 1) > 1:
        asked = {"nodes", "cpus_per_node"} & wanted.requested()
        raise UnsupportedFeature("an HTCondor job runs on one node", sorted(asked))
    removals = (
        _OVERDUE,  # even with no wall time, so that the job can be given one where it is
        layout.memory and _OVERGROWN,
        not job.rerunnable and _EVICTED,
    )
    whole_node = f"max({{TARGET.TotalCpus ?: 1, {layout.cpus}}})"
    values = {
        "accounting_group": wanted.project,
        "request_cpus": whole_node if wanted.exclusive else layout.cpus,
        "request_memory": layout.memory and round_up(layout.memory, _KIB * _KIB),
        "request_disk": layout.disk and round_up(layout.disk, _KIB),
        "request_gpus": wanted.gpus_per_node,
        "require_gpus": wanted.gpu_type and f'DeviceName == "{wanted.gpu_type}"',
        "requirements": " && ".join(_requirements(job, target)),
        "priority": None if wanted.priority is None else str(wanted.priority),
        "concurrency_limits": _concurrency_limits(wanted, site),
        "+BesgateSeconds": wanted.wall_time,
        "+BesgateKiB": layout.memory and round_up(layout.memory, _KIB),
        "periodic_remove": " || ".join(f"({clause}) =?= true" for clause in removals if clause),
    }
    native = job.native.get("condor", {})
    if odd := [name for name, value in native.items() if set(value) & set("$\\")]:
        raise UnsupportedFeature(f"{odd[0]!r} cannot hold a $ or a backslash", ["native"])
    options = _NATIVE.merged(as_options(values), native)
    return Translation(
        options=options,
        honoured=_HONOURED,
        vetted=frozenset(native),
        harmless=_NATIVE.harmless_in(native),
    )


def _concurrency_limits(wanted: Resources, site: CondorSettings) -> str:
    """HTCondor takes any name, and by default sets no limit on one that it does not know."""
    check_licences(wanted, site.licences)
    return ",".join(f"{name}:{count}" for name, count in wanted.licences.items())


def _requirements(job: Job, target: Target) -> list[str]:
    # `periodic_remove` alone would come too late to keep an evicted job from a new match.
    clauses = [] if job.rerunnable else ["(MY.NumJobStarts ?: 0) == 0"]
    if constraint := job.resources.constraint:
        marks = re.findall(r"[()]", re.sub(r'"[^"]*"', "", constraint))
        depths = [0, *accumulate(1 if mark == "(" else -1 for mark in marks)]
        if min(depths) < 0 or depths[-1]:
            raise UnsupportedFeature("its parentheses do not match", ["constraint"])
        clauses.append(f"({constraint})")
    eligible = target.eligible_nodes(job)
    if eligible and len(eligible) < len(target.nodes):
        names = json.dumps(",".join(node.name for node in eligible))
        clauses.append(f"stringListMember(TARGET.Machine, {names})")
    return clauses
