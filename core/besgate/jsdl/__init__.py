"""JSDL to `Job` and back."""

from besgate.jsdl.reader import (
    Extensions,
    JobExtension,
    Reading,
    Sweep,
    read_description,
    read_job,
    read_resources,
)
from besgate.jsdl.vocabulary import element_names
from besgate.jsdl.writer import write_job

__all__ = [
    "Extensions",
    "JobExtension",
    "Reading",
    "Sweep",
    "element_names",
    "read_description",
    "read_job",
    "read_resources",
    "write_job",
]
