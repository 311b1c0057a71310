"""The words of a `bsub` command line, as options."""

import re
from collections.abc import Iterator, Sequence

FLAGS = r"[BHKNhVx]|I[Sps]*|IX|Ne|XF|Zs|ar|hl|rn?|ti|tty|ul"
VALUED = (
    "[abcCDeEfFgGiJkLmMnopPqQRsStTuUvwWz]|alloc_flags|app|cwd|env|eo|Ep|gpu|Jd|Lp|nnodes|oo|sla|sp"
    "|wa|We|wt"
)
"""Any other option may have a value or not."""


def options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A flag's value is empty. Raises `ValueError`."""
    rest = list(reversed(words))
    while rest:
        word = rest.pop()
        if not re.match(r"-[A-Za-z]", word):
            raise ValueError(f"{word!r:.80} is not an option of bsub")
        if not re.fullmatch(r"-[A-Za-z_]+", word):
            yield word[1], word[2:]  # as in -n4
        elif re.fullmatch(FLAGS, word[1:]):
            yield word[1:], ""
        elif not re.fullmatch(VALUED, word[1:]):
            yield word[1:], rest.pop() if rest and rest[-1][:1] != "-" else ""
        elif rest:
            yield word[1:], rest.pop()
        else:
            raise ValueError(f"{word:.80} needs a value")
