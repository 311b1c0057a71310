"""What a job cannot ask for on a node that gets only a copy of the job's own directory."""

from collections.abc import Iterator

from besgate.model import Job, UnsupportedFeature

_STREAMS = ("stdin", "stdout", "stderr")
_DEVICES = ("/dev/null", "/dev/stdout", "/dev/stderr")

PLACES = ("working_directory", *_STREAMS, "patterns", "relative_to", "file_systems", "staging")
"""The fields that `check_self_contained` reads."""


def check_self_contained(job: Job) -> None:
    if problems := dict(_problems(job)):
        said = "; ".join(problems.values())
        raise UnsupportedFeature(f"this pool's nodes share no file system: {said}", list(problems))


def _problems(job: Job) -> Iterator[tuple[str, str]]:
    """Fields, each with what is wrong."""
    if _is_outside(job, "working_directory"):
        yield "working_directory", f"{job.working_directory!r:.200} is not the job's own directory"
    for stream in _STREAMS:
        if stream in job.patterns:
            yield stream, f"the name of {stream} cannot be a pattern"
        elif getattr(job, stream) not in _DEVICES and _is_outside(job, stream):
            yield stream, f"{getattr(job, stream)!r:.200} is outside the job's directory"
    if shared := [s.name for s in job.file_systems if (s.mount_point or "").startswith("/")]:
        yield "file_systems", f"they do not have {', '.join(shared)}"
    if link := next((entry for entry in job.staging if entry.link), None):
        yield "link", f"{link.file!r:.200} must be staged as a copy"


def _is_outside(job: Job, field: str) -> bool:
    path: str = getattr(job, field) or ""
    return ".." in path.split("/") or (path.startswith("/") and field not in job.relative_to)
