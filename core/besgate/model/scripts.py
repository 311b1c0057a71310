"""A script as its file has it. Bytes that are not UTF-8 are kept as Python's surrogate escapes."""

from besgate.model import decoding


def is_script(content: bytes) -> bool:
    """Some schedulers take one that has directives or a comment, and no #! line."""
    return decoding.unpadded(content).startswith("#") and not decoding.is_json(content)


def script_text(content: bytes) -> str:
    return decoding.text_of(content, "the script", "surrogateescape")


def script_bytes(script: str) -> bytes:
    return script.encode(errors="surrogateescape")


def interpreter(script: str) -> list[str]:
    """As Linux reads a #! line: a program, and all the rest as one argument. Empty without one."""
    first = script.partition("\n")[0]
    return first.removeprefix("#!").strip().split(None, 1) if first.startswith("#!") else []
