"""The values of `--sweep`. What was meant as something else must not quietly become a value."""

import re

from besgate.model import InvalidRequest

_VALUE = re.compile(r"""[^\S\n]*(?:"([^"]*)"|'([^']*)'|([^,\n]*?))[^\S\n]*(?:,\s*|\n|\Z)""")
_DOTS = re.compile(r"[^/]\.\.|\.\.[^/]|\u2026")  # but for a path's `..`
_OTHER_RANGE = re.compile(r"(-?[\d.]+) *[-:\u2013] *([\d.]+)(:[\d.]+)?(?:%\d+)?")


def sweep_values(name: str, text: str) -> str | list[str]:
    """A range, or a list. A value in quotes is taken as it is."""
    text = text.strip()
    found = [match for match in _VALUE.finditer(text) if match[0] or text[-1:] in ("", ",")]
    bare = [match[3] for match in found if match[3] is not None]
    if len(bare) == len(found) == 1 and re.match(r"[+-]?\d[^/]*\.\.[^/]*\Z", text):
        return re.sub(r"\s*(\.\.|:)\s*", r"\1", text)
    for value in bare:
        if problem := _problem(
            value, is_alone=len(found) == 1, among_numbers=any(map(str.isdecimal, bare))
        ):
            hint = f"""If that is meant as a value, quote it: '{name}="{value:.40}"'"""
            raise InvalidRequest(f"--sweep {name}: {problem}. {hint}", ["sweep"])
    return [match[match.lastindex or 0] for match in found]


def _problem(value: str, *, is_alone: bool, among_numbers: bool) -> str | None:
    if not value:
        return "a value is empty; look for a stray comma, or a space outside quotes"
    if _DOTS.search(value):
        return f"{value!r:.60} is not a range of numbers that stands alone, as 1..100 or 0..1:0.25"
    if (is_alone or among_numbers) and _OTHER_RANGE.fullmatch(value):
        return f"{value!r:.60} is not a range; write FIRST..LAST or FIRST..LAST:STEP, by itself"
    if any(value.count(left) != value.count(right) for left, right in ("()", "[]", "{}")):
        return f"{value!r:.60} has half a pair of brackets; a list is A,B with none"
    if is_alone and re.search(r"[*?[({;\s]", value):
        return f"{value!r:.60} is one value, and is not expanded; list the values with commas"
    return None
