"""Values that are known only once a job runs, such as `out-${native_id}.txt`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_PART = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::([1-9][0-9]?))?\}|\$\$|[^$]+|\$")


class Placeholder(NamedTuple):
    name: str
    width: int
    """A number is padded to it with zeros."""


# What lies between these counts only if all that comes before them is a directory's path.
IF_DIRECTORY, END_IF = Placeholder("if_directory", 0), Placeholder("end_if", 0)


def with_number(pattern: str, name: str, number: int) -> str:
    """With that one placeholder filled in."""
    return _PART.sub(
        lambda found: str(number).zfill(int(found[2] or 0)) if found[1] == name else found[0],
        pattern,
    )


def parts(pattern: str) -> Iterator[str | Placeholder]:
    """A pattern's plain text, and its placeholders, each of which has a `name` and a `width`."""
    for found in _PART.finditer(pattern):
        if found[0] == "$":
            raise ValueError(f"{pattern!r:.80} has a $ that is neither ${{NAME}} nor $$")
        yield Placeholder(found[1], int(found[2] or 0)) if found[1] else found[0].replace("$$", "$")
