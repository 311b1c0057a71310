"""Sweeps, as the built-in plugins read them, with no service."""

from besgate import Job, jsdl
from besgate.builtin import jsdl_sweep, value_sweep


def read(request):
    """A `Job` or a document."""
    if isinstance(request, Job):
        return jsdl.Reading(request, sweep=value_sweep.besgate_sweep(request))
    return jsdl.read_description(request, sweep_of=jsdl_sweep.besgate_sweep)
