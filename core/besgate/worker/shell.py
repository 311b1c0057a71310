"""Text for a POSIX shell."""

import re

SHELL_OWNED = re.compile(
    r"_|(?:BASH|ZSH|EPOCH|KSH|besgate_).*|.*[.-].*|[EP]?[UGP]ID|GROUPS|S?RANDOM|SECONDS|LINENO|IFS"
    r"|OPTIND|SHELLOPTS|SHLVL|FUNCNAME|HISTCMD|DIRSTACK|PIPESTATUS|USERNAME|status|path|argv"
)
"""A shell refuses these names, or gives them its own meaning, so `env` sets them at the last
moment."""

NOT_STARTED = 125
"""The status of a job whose program was never tried. A shell's own 126 and 127 are kept."""


def quote(text: str) -> str:
    """Always quoted, unlike `shlex.quote`: zsh would expand a bare `=word`."""
    return "'" + text.replace("'", "'\\''") + "'"
