"""Warnings about a job that is valid, but unlikely to be what was meant."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from besgate.cli.in_and_out import InAndOut
from besgate.model import Job
from besgate.model.sweeps import SWEEP_PLACEHOLDER

_MAX_NAMED = 5


def in_sweep(job: Job) -> Iterator[str]:
    texts = (job.executable, *job.arguments, job.name, job.stdin, job.stdout, job.stderr)
    used = {name for text in texts for name in SWEEP_PLACEHOLDER.findall(text or "")}
    for name in sorted(used - job.sweep.keys())[:_MAX_NAMED] if job.sweep else ():
        yield f"{{{name}}} stays as it is: the sweep has only {', '.join(job.sweep)}"


def unsent_files(job: Job | bytes, in_and_out: InAndOut) -> Iterator[str]:
    """The local files that a job names, and will not find in the new directory that it runs in."""
    if not isinstance(job, Job) or job.submit_directory or job.working_directory:
        return
    if job.await_uploads and not in_and_out.uploads:  # `besgate put` is to follow
        return
    there = (*in_and_out.uploads, *in_and_out.downloads, *(entry.file for entry in job.staging))
    program = job.executable if "/" in (job.executable or "") else None
    values = (word.partition("=")[2] if word.startswith("-") else word for word in job.arguments)
    unsent = [
        word
        for word in dict.fromkeys(filter(None, (program, job.stdin, *values)))
        if (path := Path(word)).parts and not path.anchor and ".." not in path.parts
        if os.path.exists(word)  # noqa: PTH110  # which no text makes raise
        if not any(path.is_relative_to(sent) or Path(sent).is_relative_to(path) for sent in there)
    ][:_MAX_NAMED]
    if unsent:
        flags = " ".join(f"--in {shlex.quote(word)}" for word in unsent)
        yield f"the job runs in a new directory, without {', '.join(unsent)}; add `{flags}`"
