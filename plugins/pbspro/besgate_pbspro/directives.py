"""`#PBS` lines as PBS Pro reads them, as the fields of a job."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from besgate.hookspecs import PosixBatchDialect, ScriptDraft, keep_as_written, parse_integer
from besgate_pbspro import chunks
from besgate_pbspro.settings import PbsSettings

_INDEX = "PBS_ARRAY_INDEX"
# Where there is no `select`, PBS makes one of these.
_OLD_STYLE = ("nodes", "ncpus", "ngpus", "mem", "vmem", "host", "arch")
SIZE_OPTIONS = tuple(f"l.{name}" for name in ("select", "place", *_OLD_STYLE))
CHUNK_REQUEST = r"\w+=\w[\w.-]*"


class PbsDialect(PosixBatchDialect):
    name = "pbspro"
    prefix = "#PBS"
    extra_options = "fGIJ:P:R:X"

    def read_option(self, name: str, value: str, draft: ScriptDraft) -> None:
        site, resource = _site(draft), name.removeprefix("l.") if "." in name else ""
        match name:
            case "J":
                draft.set_array(_INDEX, value)
            case "W.max_run_subjobs":
                draft.fields["max_concurrent"] = parse_integer(value)
            case "A" | "P" if _is_project(name, draft):
                draft.resources["project"] = value
                draft.notes["charged by"] = name
            case "A" | "P":
                draft.native[name] = value
            case _ if name in SIZE_OPTIONS:
                draft.notes[resource] = value
            case _ if resource in site.licences:
                draft.resources.setdefault("licences", {})[resource] = parse_integer(value)
            case "f":
                pass  # it bears on the submit command alone
            case _:
                super().read_option(name, value, draft)

    def output_pattern(self, written: str, draft: ScriptDraft) -> str:
        if "$" in written and draft.settings is None:
            raise ValueError("PBS Pro would not expand the $ in this name, and Torque would")
        return re.sub(r"^~(?=/|$)", "${HOME}", written.replace("$", "$$"))

    def finish(self, draft: ScriptDraft) -> None:
        _set_resources(draft)
        keep_as_written(draft, _written(draft))
        index = draft.index_pattern
        for stream in draft.notes.keys() & {"stdout", "stderr"} if index else ():
            draft.notes[stream] = draft.notes[stream].replace("^array_index^", index)
        job = f"{draft.array_pattern}[{index}]" if index else "${native_id}"
        self.set_outputs(
            draft, suffix=f".{index}" if index else "", in_directory=(f"{job}.OU", f"{job}.ER")
        )
        draft.set_variables(PBS_ARRAY_INDEX=index, PBS_ARRAY_ID=index and "${array_id}[]")
        super().finish(draft)


def _site(draft: ScriptDraft) -> PbsSettings:
    return draft.settings if isinstance(draft.settings, PbsSettings) else PbsSettings()


def _is_project(option: str, draft: ScriptDraft) -> bool:
    """Another scheduler has one account, which either option can name."""
    if draft.settings is None:
        return bool(draft.notes.get("charged by", option) == option)
    return (option == "P") == _site(draft).projects


def read_sizes(options: Mapping[str, str], draft: ScriptDraft) -> None:
    draft.notes |= {name.removeprefix("l."): value for name, value in options.items()}
    _set_resources(draft)


def _written(draft: ScriptDraft) -> dict[str, str]:
    return {name: draft.notes[name[2:]] for name in SIZE_OPTIONS if name[2:] in draft.notes}


def _set_resources(draft: ScriptDraft) -> None:
    written = _written(draft)
    if odd := [name for name, value in written.items() if not re.fullmatch(r"[^,\s]+", value)]:
        raise ValueError(f"-l {odd[0][2:]} needs one value")
    try:
        _set_fields(draft)
    except chunks.Unlike:
        if draft.settings is None:
            raise
        draft.native |= written


def _set_fields(draft: ScriptDraft) -> None:
    notes = draft.notes
    old = {name: notes[name] for name in _OLD_STYLE if name in notes}
    if old and (new := notes.keys() & {"select", "place"}):
        raise ValueError(f"PBS does not take -l {min(old)} together with -l {max(new)}")
    select, place = (
        chunks.of_old_style(old) if old else (notes.get("select", "1"), notes.get("place", ""))
    )
    count, chunk = chunks.of_select(select)
    if "select" in notes or old:
        _set_chunks(draft, count, chunk, place.split(":"))
    if "excl" in place.split(":"):
        draft.resources["exclusive"] = True
    if set(place.split(":")) - {"", "free", "scatter", "pack", "excl"}:
        draft.native["l.place"] = ":".join(word for word in place.split(":") if word != "excl")


def _set_chunks(draft: ScriptDraft, count: int, chunk: dict[str, str], place: list[str]) -> None:
    site, wanted = _site(draft), draft.resources
    if not all(re.fullmatch(CHUNK_REQUEST, "=".join(each)) for each in chunk.items()):
        raise chunks.Unlike("-l select has a value that is not a plain word")
    cpus = parse_integer(chunk.pop("ncpus", "1"))
    ranks = parse_integer(chunk.pop("mpiprocs", "1"), 0)
    threads = parse_integer(chunk.pop("ompthreads")) if "ompthreads" in chunk else None
    gpus = parse_integer(chunk.pop("ngpus", "0"), 0)
    if not ranks or cpus % ranks:
        draft.native["select.mpiprocs"] = str(ranks)
        ranks, threads = 1, threads or max(cpus // (ranks or 1), 1)
    wanted |= {"tasks": count * ranks, "cpus_per_task": cpus // ranks}

    # The fields can leave tasks free to lie anywhere, but not groups of them.
    if "pack" in place or count == 1:
        nodes = 1
    elif {"scatter", "vscatter"} & {*place}:
        nodes = count
    elif ranks > 1 or gpus:
        nodes = count
        _keep_free(draft)
    else:
        nodes = 0
    if nodes:
        wanted |= {"nodes": nodes, "gpus_per_node": gpus * count // nodes or None}
    for field, name in (("memory", "mem"), ("disk", site.disk)):
        if name and name in chunk:
            total = PbsDialect.parse_size(chunk.pop(name)) * count
            wanted |= {f"{field}_per_node": total // nodes} if nodes else {field: total}
    if gpus and site.gpu_type and site.gpu_type in chunk:
        wanted["gpu_type"] = chunk.pop(site.gpu_type)
    if draft.settings is None:
        draft.native |= {f"select.{name}": value for name, value in chunk.items()}
        if "nodes" not in draft.notes:  # which may be for Torque, where threads are not limited
            threads = threads or draft.wanted.cpus_per_task
    elif chunk:
        wanted["constraint"] = ":".join(map("=".join, chunk.items()))
    draft.set_variables(OMP_NUM_THREADS=threads, NCPUS=threads)


def _keep_free(draft: ScriptDraft) -> None:
    if draft.job.resources.nodes:
        return
    if any(fnmatchcase("l.place", allowed) for allowed in _site(draft).allow_native or ()):
        draft.native["l.place"] = "free"
    elif draft.settings is None:
        draft.notices.append("each chunk of select gets a node of its own, as with place=scatter")
