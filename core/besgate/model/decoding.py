"""The bytes of a file that a person has saved, as text, JSON, TOML or a script."""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from besgate.model.errors import ConfigError, InvalidRequest, TooLarge

# A comment above JSON is a mistake, but must not make it a shell script or broken XML.
_JSON = re.compile(r'[{[]|/[/*]|(?:#.*\n\s*)++\{\s*"\w+"\s*:')
# Each is for the last character before the place where a parser stopped, and what follows.
_SLIPS = {
    r".?,\s*[]}]": "remove the comma before the closing bracket",
    r".(?:#|//|/\*|;)": "remove the comment",
    ".['\u2018\u2019\u201c\u201d]": 'use straight double quotes (")',
    ".[\xa0\u200b\ufeff]": "an invisible character is there, such as a no-break space; remove it",
}


def decode(content: bytes, errors: str = "strict") -> str:
    """Text in any of Unicode's encodings, without its byte-order mark."""
    return content.decode(json.detect_encoding(content), errors)


def text_of(content: bytes, what: str, errors: str = "strict") -> str:
    """Raises `InvalidRequest`, in which `what` names the file."""
    try:
        return decode(content, errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"line {line} of {what} is not UTF-8 text; save the file as UTF-8"
        raise InvalidRequest(message) from None


def unpadded(content: bytes) -> str:
    """Enough to tell a file's kind by, as names and media types often lie."""
    return decode(content, "replace").lstrip("\ufeff \t\r\n")


def is_json(content: bytes) -> bool:
    return bool(_JSON.match(unpadded(content)))


def parse_json(content: bytes) -> Any:
    text = text_of(content, "the JSON")
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
        if '"sweep"' in text:  # its values become text, and 3.10 must not become 3.1
            for job, written in zip(
                _jobs(data), _jobs(json.loads(text, parse_float=str)), strict=True
            ):
                job["sweep"] = written["sweep"]
        return data
    except InvalidRequest:
        raise
    except RecursionError:
        raise TooLarge("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the JSON is not valid: {_with_advice(error, text)}") from None


def _jobs(data: Any) -> list[dict[str, Any]]:
    """Those that have a sweep, in a document that is one job or a batch."""
    batch = data.get("jobs") if isinstance(data, dict) else None
    jobs = batch if isinstance(batch, list) else [data]
    return [job for job in jobs if isinstance(job, dict) and "sweep" in job]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidRequest(f"the key {key!r:.80} is given twice", [key[:80]])
    return members


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = text_of(path.read_bytes(), str(path))
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except InvalidRequest as error:
        raise ConfigError(str(error)) from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {_with_advice(error, text)}") from None


def _with_advice(error: ValueError, text: str) -> str:
    """A parser says only what it expected. The text may be secret, so none of it is shown."""
    said = str(error)
    if re.search("escape|hex value", said):
        return f"{said}; write each backslash twice"
    if not (place := re.search(r"line (\d+),? column (\d+)", said)):
        return said
    rest = text.split("\n", int(place[1]) - 1)[-1][int(place[2]) - 1 :]
    around = (text.removesuffix(rest).rstrip()[-1:] or " ") + rest
    return next((f"{said}; {fix}" for slip, fix in _SLIPS.items() if re.match(slip, around)), said)


def is_script(content: bytes) -> bool:
    """Some schedulers take one that has directives or a comment, and no #! line."""
    return unpadded(content).startswith("#") and not is_json(content)


def script_text(content: bytes) -> str:
    return text_of(content, "the script", "surrogateescape")


def script_bytes(script: str) -> bytes:
    return script.encode(errors="surrogateescape")


def interpreter(script: str) -> list[str]:
    """As Linux reads a #! line: a program, and all the rest as one argument. Empty without one."""
    first = script.partition("\n")[0]
    return first.removeprefix("#!").strip().split(None, 1) if first.startswith("#!") else []
