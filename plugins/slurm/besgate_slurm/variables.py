"""The variables that `sbatch` takes for options, passes on, and sets for a script."""

import re
from collections.abc import Iterator, Mapping, Sequence

import attrs

from besgate.hookspecs import ScriptDraft

INDEX = "SLURM_ARRAY_TASK_ID"

_OPTIONS = {
    **{
        f"SBATCH_{option.upper().replace('-', '_')}": option
        for option in (
            *("account", "acctg-freq", "batch", "cluster-constraint", "clusters", "constraint"),
            *("container", "container-id", "core-spec", "cpus-per-gpu", "delay-boot"),
            *("distribution", "error", "exclusive", "export", "get-user-env", "gpu-bind"),
            *("gpu-freq", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres"),
            *("gres-flags", "hint", "input", "job-name", "mem-bind", "mem-per-cpu", "mem-per-gpu"),
            *("network", "no-kill", "no-requeue", "open-mode", "output", "overcommit", "partition"),
            *("power", "profile", "qos", "requeue", "reservation", "signal", "spread-job"),
            *("thread-spec", "threads-per-core", "tres-bind", "tres-per-task", "use-min-nodes"),
            *("wait", "wait-all-nodes", "wckey"),
        )
    },
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_CPU_FREQ_REQ": "cpu-freq",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_SEGMENT_SIZE": "segment",
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
}
# Of a command. srun reads those with SLURM_, and a site may have set only the others.
_OF_COMMANDS = {
    f"{prefix}_{name}": _OPTIONS[f"SBATCH_{name}"]
    for prefix in ("SBATCH", "SLURM")
    for name in ("ACCOUNT", "CONSTRAINT", "PARTITION", "QOS", "RESERVATION", "TIMELIMIT", "WCKEY")
}
_SWITCHES = {"no-requeue", "overcommit", "requeue", "spread-job", "use-min-nodes", "wait"}
_MEMORY = {"mem": "memory_per_node", "mem-per-cpu": "memory_per_cpu", "mem-per-gpu": ""}


def options_in(variables: Mapping[str, str], draft: ScriptDraft) -> Iterator[tuple[str, list[str]]]:
    # A directive's way to ask for memory excludes a variable's other way.
    ways = {
        way for way, field in _MEMORY.items() if field in draft.resources or way in draft.native
    }
    for name, option in (_OPTIONS if draft.job.script else _OF_COMMANDS).items():
        if (value := variables.get(name)) is None or (option in _MEMORY and ways - {option}):
            continue
        if option in _SWITCHES:
            if value.lower() in ("", "yes") or re.fullmatch(r"0*[1-9][0-9]*", value):
                yield name, [f"--{option}"]
        elif value or option in ("exclusive", "get-user-env", "no-kill"):
            yield name, [f"--{option}={value}" if value else f"--{option}"]


def export(draft: ScriptDraft) -> None:
    """Act on the last `--export`, and on `--get-user-env`."""
    if (text := draft.notes.get("export")) is not None:
        # Quotation marks protect a comma, and stay in the value.
        entries = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
        words = {entry.upper() for entry in entries} & {"ALL", "NONE", "NIL"}
        (draft.export_all if "ALL" in words else draft.export_none)("--export=ALL")
        passed = [entry for entry in entries if entry.upper() not in words]
        if text.upper() != "ALL":
            passed.append(f"SLURM_EXPORT_ENV={text}")  # srun goes by it
        draft.export(passed)
        if (shell := draft.job.surroundings) and shell.environment.get("SBATCH_EXPORT") == text:
            names = {entry.partition("=")[0] for entry in passed if "=" in entry}
            draft.fields["secret_environment"] = {n: draft.environment.pop(n) for n in names}
        if "NIL" in words:
            draft.fields["clean_environment"] = True
        elif text.upper() != "ALL":
            draft.notes["get-user-env"] = ""
    if "get-user-env" in draft.notes:
        draft.environment["SLURM_GET_USER_ENV"] = "1"
        draft.surroundings = draft.surroundings and attrs.evolve(draft.surroundings, login=True)


def set_for_script(draft: ScriptDraft) -> None:
    """Those that Slurm would set otherwise for besgate's job script, or that nobody else sets."""
    draft.set_pattern("environment.SLURM_SUBMIT_DIR", draft.submit_directory)
    draft.set_pattern("environment.SLURM_JOB_NAME", "${name}")
    wanted = draft.wanted
    if draft.index_variable:
        # Its members need not be in one native array.
        draft.set_variables(
            SLURM_ARRAY_JOB_ID=draft.array_pattern,
            SLURM_ARRAY_TASK_ID=draft.index_pattern,
            **_bounds(draft.indices),
        )
    if "gpus-per-node" in draft.notes:  # the job asks with --gres, which does not set it
        gpus = ":".join(filter(None, (wanted.gpu_type, str(wanted.gpus_per_node))))
        draft.environment["SLURM_GPUS_PER_NODE"] = gpus
    if mode := draft.notes.get("open-mode"):
        draft.environment["SLURM_OPEN_MODE"] = mode
    if draft.settings is None:
        counts = {"CPUS_PER_TASK": wanted.cpus_per_task, "NTASKS": wanted.tasks}
        draft.environment |= {f"SLURM_{name}": str(n) for name, n in counts.items() if n}
        draft.set_pattern("environment.SLURM_JOB_ID", "${native_id}")
        if re.search(r"(?m)^\s*srun\b", draft.job.script or ""):
            draft.notices.append("the script runs srun, and this backend is not Slurm")


def _bounds(indices: Sequence[int]) -> dict[str, int]:
    if not indices:
        return {}
    step = indices.step if isinstance(indices, range) else 1
    facts = {"COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1], "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": number for name, number in facts.items()}
