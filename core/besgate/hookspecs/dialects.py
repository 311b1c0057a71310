"""How one scheduler's directives, the comments at the top of a batch script, are read."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from besgate.hookspecs.script_draft import ScriptDraft

_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|(?!\s#).)*""")


class Dialect(ABC):
    """Reads one scheduler's directives. Each must become part of the job or raise: none may be
    passed over."""

    name: str
    """The name of the scheduler's driver."""
    prefix: str
    """What a directive's line begins with, such as `#JOB`."""
    whole_script: bool = False
    """Whether the scheduler also reads the directives that follow the first command."""
    indented: bool = False
    """Whether the scheduler also reads the directives that are indented."""

    passes_on: frozenset[str] = frozenset()
    """What the scheduler's own command takes from the submitter's shell by default: any of
    "variables", "limits" and "umask"."""

    logs_in: bool = False
    """Whether a job that has all those variables reads the login profile too."""

    def options_in(
        self, variables: Mapping[str, str], draft: ScriptDraft
    ) -> Iterable[tuple[str, Sequence[str]]]:
        """Each of the submitter's variables that the scheduler's own command takes for an option:
        its name, and words for `read`. They follow the directives. Of a job that is no script,
        they can set only the resources and the native options."""
        return ()

    def words(self, text: str) -> Sequence[str]:
        """Split what follows the prefix. By default as a shell would, with nothing expanded."""
        uncommented = _BEFORE_COMMENT.match(text)
        return shlex.split(uncommented[0] if uncommented else "")

    @abstractmethod
    def read(self, words: Sequence[str], draft: ScriptDraft) -> None:
        """Put what one line says into the draft. Raise `ValueError` with the cause; the service
        adds which line it was."""

    @abstractmethod
    def finish(self, draft: ScriptDraft) -> None:
        """After the last line: add the scheduler's defaults, and the variables that scripts
        expect."""
