"""Checks what hooks read of a job against what they have declared with `reads`."""

import contextlib
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

import attrs

from besgate.model import Job, Trait

_WATCHED = frozenset(Job.fields_with(Trait.OWN_VALUE))
_COPYING = (attrs.evolve.__code__, Job.changed.__code__, Job.__init__.__code__)


@contextlib.contextmanager
def undeclared_reads() -> Iterator[set[str]]:
    """Collect each read, by a hook with `reads` that runs in this process, of an undeclared field
    in which jobs that share an admission can differ. Each is as `MODULE.HOOK reads FIELD`."""
    found = set[str]()

    def read(job: Job, name: str) -> Any:
        fields = _WATCHED if name == "__dict__" else _WATCHED & {name}
        if fields and (call := _running_hook(inspect.currentframe())):
            hook, given = call
            if not any(getattr(given or job, field) for field in hook.reads_all_with):
                whose = f"{hook.__module__}.{hook.__qualname__}"
                found.update(f"{whose} reads {field}" for field in fields.difference(hook.reads))
        return object.__getattribute__(job, name)

    # On the class, so that a hook's own copies of the job are watched too.
    with mock.patch.object(Job, "__getattribute__", read):
        yield found


def _running_hook(frame: FrameType | None) -> tuple[Any, Job | None] | None:
    """The outermost, and its job. None if it has declared nothing, or is only copying a job."""
    hook, job = None, None
    while frame := frame and frame.f_back:
        if frame.f_code in _COPYING or frame.f_globals is globals():
            return None
        if (name := frame.f_code.co_name).startswith("besgate_"):
            hook = getattr(frame.f_locals.get("self"), name, None) or frame.f_globals.get(name)
            job = frame.f_locals.get("job")
    return (hook, job) if hasattr(hook, "reads") else None
