"""The words of a `qsub` command line, as options."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

FLAGS = "clear|cwd|h|hard|help|notify|soft|terse|V|verbose|verify"
VALUED = (
    "@|a|A|ac|ar|b|binding|c|C|ckpt|dc|dl|e|hold_jid|hold_jid_ad|i|j|js|jsv|l|m|M|masterq|N|now|o"
    "|p|P|pe|pty|q|r|R|S|sc|shell|sync|t|tc|v|w|wd"
)
"""Any other option is one of another Grid Engine's, and may have a value or not."""
_BINDING_INSTANCES = ("env", "pe", "set")


def options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A flag's value is empty, and one of two words has a space. Raises `ValueError`."""
    rest = list(reversed(words))
    while rest:
        word = rest.pop()
        if not word.startswith("-") or not (name := word[1:]):
            raise ValueError(f"{word!r:.80} is not an option of qsub")
        has_instance = name == "binding" and rest and rest[-1] in _BINDING_INSTANCES
        if re.fullmatch(VALUED, name):
            count = 2 if name == "pe" or has_instance else 1
        elif re.fullmatch(FLAGS, name):
            count = 0
        else:
            count = len(list(takewhile(lambda each: each[:1] != "-", reversed(rest))))
            if count > 1:
                raise ValueError(f"{word:.80} has several values, and besgate can pass on one")
        if len(rest) < count:
            raise ValueError(f"{word:.80} needs {'a value' if count == 1 else 'two values'}")
        yield name, " ".join(rest.pop() for _ in range(count))


def yes(text: str) -> bool:
    if text.lower() not in ("y", "yes", "n", "no"):
        raise ValueError(f"{text!r:.80} is neither y nor n")
    return text.lower().startswith("y")
