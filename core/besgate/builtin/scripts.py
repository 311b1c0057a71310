"""Reads a batch script's directives into its job, by the dialects that other plugins offer."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from besgate.hookspecs import Dialect, Rewrite, ScriptDraft, Target, hookimpl, reads
from besgate.model import (
    InvalidRequest,
    Job,
    Resources,
    Surroundings,
    UnsupportedFeature,
    printable,
)

# What all schedulers' directives look like, so that those of one with no plugin here are noticed.
_ANY_DIRECTIVE = re.compile(r"#(?!TODO|FIXME|NOTE|XXX)(?:[A-Z]{2,}|\$)(?=\s+--?[A-Za-z])")
_SIGNALS_ITS_GROUP = re.compile(r"\bkill\b.{0,40}\s\"?-\"?\$\{?\$|killpg\(os\.getpid")
_NO_LEADER = "the script does not lead its process group, so signal that as 0, and not as -$$"
_MAX_DIRECTIVES = 1000
_MAX_LINE = 16_384
_MAX_NAMED = 10
_UNSET = Job(script="#")

_Lines = Sequence[tuple[int, str]]
_Effects = dict[int, str]
"""By the number of a directive's line: its text and what it became, in words."""


@hookimpl(tryfirst=True)
@reads(all_with=("script", "surroundings"))
def besgate_rewrite(job: Job, target: Target, dialects: Sequence[Dialect]) -> Rewrite | None:
    own = [each for each in dialects if each.name == target.driver and job.surroundings]
    if job.script is None:
        return Rewrite(_with_variables_read(job, own[0], target)) if own else None
    text, notices = _mended(job.script)
    lines = list(enumerate(text.split("\n"), start=1))
    candidates = (
        [] if job.ignore_directives else _dialects_of(lines, dialects, target.driver) or own
    )
    dialect, draft, directives = _best_reading(job, lines, candidates, target)
    if not job.ignore_directives:
        notices += [_NO_LEADER] if _SIGNALS_ITS_GROUP.search(text) else []
        notices += [*draft.notices, *_passed_over(lines, dialect, directives, dialects)]
    job = _overridden(draft, dialect, _with_interpreter(text, draft))
    replaced = Resources(**draft.resources).requested() - job.resources.requested()
    if names := ", ".join(sorted(name for name in replaced if not name.startswith("memory"))):
        notices.insert(0, f"the job's own counts contradict the script's, and replace its {names}")
    distinct = dict.fromkeys(map(printable, notices))
    steps = tuple(f"line {number}: {effect}" for number, effect in directives.items())
    return Rewrite(job, tuple(distinct)[:_MAX_NAMED], steps)


def _with_variables_read(job: Job, dialect: Dialect, target: Target) -> Job:
    """A command, with the resources that its submitter's variables ask the scheduler for."""
    draft = ScriptDraft(job=job, settings=target.settings)
    if problems := _read_variables(dialect, draft):
        raise UnsupportedFeature("; ".join(problems.values()), list(problems))
    if not (draft.resources or draft.native):
        return job
    resources = Resources(**draft.resources).overlaid(job.resources)
    return attrs.evolve(job, resources=resources, native=_native(draft, dialect))


def _read_variables(dialect: Dialect, draft: ScriptDraft) -> dict[str, str]:
    """Returns the problems, by name."""
    problems, job = {}, draft.job
    variables = job.surroundings.environment if job.surroundings else {}
    for name, words in dialect.options_in(variables, draft):
        try:
            dialect.read(words, draft)
        except ValueError as error:
            problems[name] = f"the variable {name}: {error}"
    return problems


def _by_default(surroundings: Surroundings | None, dialect: Dialect) -> Surroundings | None:
    """What the scheduler's own command would pass on of them."""
    return surroundings and attrs.evolve(
        surroundings,
        all_variables=surroundings.all_variables and "variables" in dialect.passes_on,
        limits=surroundings.limits if "limits" in dialect.passes_on else {},
        umask=surroundings.umask if "umask" in dialect.passes_on else None,
        login=surroundings.login or dialect.logs_in,
    )


def driver_for(script: str, dialects: Sequence[Dialect]) -> str | None:
    """The driver of the scheduler that a script was written for, if it has directives."""
    lines = list(enumerate(_mended(script)[0].split("\n"), start=1))
    return next((each.name for each in dialects if _own_lines(lines, each)), None)


def _mended(script: str) -> tuple[str, list[str]]:
    """Without what an editor adds and a shell trips over, and the notices that say so."""
    text, notices = script.removeprefix("\ufeff"), []
    if "\r\n" in text or ("\r" in text and "\n" not in text):
        text = re.sub(r"\r+\n" if "\n" in text else r"\r", "\n", text)
        notices.append("the script's Windows line ends were changed to Unix ones")
    # Joining files leaves these, and the directives from there on would go unread.
    text, marks = re.subn("(?m)^[\ufeff\u200b]+(?=#)", "", text)
    if marks:
        notices.append("invisible characters before the script's # lines were removed")
    if text.lstrip().startswith("#!") and not text.startswith("#!"):
        text = text.lstrip()
        notices.append("the blank space before the script's #! line was removed")
    return text, notices


def _head(lines: _Lines) -> _Lines:
    """All that is above the first command."""
    commands = (number for number, line in lines if line.strip()[:1] not in ("", "#"))
    return lines[: next(commands, len(lines) + 1) - 1]


def _begins_with(line: str, prefix: str) -> bool:
    """`#$(date)` is a command commented out, and `#PREFIX: -q x` a mistyped directive."""
    return line.startswith(prefix) and bool(re.match(r"$|\s|-|[:=]\s*-", line[len(prefix) :]))


def _own_lines(lines: _Lines, dialect: Dialect) -> _Lines:
    scope = lines if dialect.whole_script else _head(lines)
    if dialect.indented:
        scope = [(number, line.lstrip()) for number, line in scope]
    return [(number, line) for number, line in scope if _begins_with(line, dialect.prefix)]


def _dialects_of(lines: _Lines, dialects: Sequence[Dialect], driver: str) -> Sequence[Dialect]:
    """All that read the script's prefix, with the backend's own first."""
    # Further down, another scheduler's prefix is more likely a comment or a here-document's.
    head = _head(lines)
    ranked = sorted(dialects, key=lambda each: (each.name != driver, each.name))
    for dialect in ranked:
        if _own_lines(lines if dialect.name == driver else head, dialect):
            return [each for each in ranked if each.prefix == dialect.prefix]
    for number, line in head:
        if found := _ANY_DIRECTIVE.match(line):
            raise UnsupportedFeature(
                f"line {number} of the script is a {found[0]} directive, and no plugin here reads "
                "those. Install that scheduler's, or else set ignore_directives",
                [found[0]],
            )
    return []


def _best_reading(
    job: Job, lines: _Lines, dialects: Sequence[Dialect], target: Target
) -> tuple[Dialect | None, ScriptDraft, _Effects]:
    """Schedulers that share a prefix differ in their options, which tell whose script it is."""
    unportable, refusals = [], []
    for dialect in dialects:
        at_home = dialect.name == target.driver
        draft = ScriptDraft(
            job=job,
            settings=target.settings if at_home else None,
            surroundings=_by_default(job.surroundings, dialect),
        )
        try:
            directives = _read_directives(_own_lines(lines, dialect), dialect, draft)
        except UnsupportedFeature as refusal:
            refusals.append(refusal)
            continue
        if dialect is not dialects[0]:
            draft.notices.append(f"the {dialect.prefix} lines were read as for {dialect.name}")
        if draft.surroundings and not at_home and not draft.surroundings.all_variables:
            draft.notices.append(f"as a script for {dialect.name}, it lacks your shell's variables")
        if at_home or not draft.native:
            return dialect, draft, directives
        unportable.append((dialect, draft, directives))
    if refusals and (not unportable or dialects[0].name == target.driver):
        raise refusals[0]
    plain = ScriptDraft(job=job, settings=None, surroundings=job.surroundings)
    return unportable[0] if unportable else (None, plain, {})


def _read_directives(lines: _Lines, dialect: Dialect, draft: ScriptDraft) -> _Effects:
    if len(lines) > _MAX_DIRECTIVES:
        raise InvalidRequest(f"the script has over {_MAX_DIRECTIVES:,} directives", ["script"])
    directives, problems = _Effects(), {}
    for number, line in lines:
        before = dict(_said(draft))
        try:
            if len(line) > _MAX_LINE:
                raise ValueError(f"it has over {_MAX_LINE:,} characters")
            dialect.read(dialect.words(line.removeprefix(dialect.prefix)), draft)
        except ValueError as error:
            problems[line.strip()[:80]] = f"line {number} ({line.strip():.80}): {error}"
        changes = (f"{key} = {value!r}" for key, value in _said(draft) if before.get(key) != value)
        directives[number] = f"{line.strip()}  =>  {', '.join(changes) or 'the default'}"
    if draft.settings is not None:
        problems |= _read_variables(dialect, draft)
    try:
        if not problems:
            dialect.finish(draft)
    except ValueError as error:
        problems[dialect.prefix] = str(error)
    if problems:
        causes = "; ".join(list(problems.values())[:_MAX_NAMED])
        raise UnsupportedFeature(f"cannot honour the script: {causes}", list(problems)[:_MAX_NAMED])
    return directives


def _said(draft: ScriptDraft) -> Iterator[tuple[str, object]]:
    """All that the directives have set so far, from which each one's effect is told."""
    parts = {"fields": "", "resources": "", "notes": "", "environment": "$", "native": "native "}
    for part, label in parts.items():
        for name, value in getattr(draft, part).items():
            yield label + name, value.copy() if isinstance(value, dict | list) else value
    yield "interpreter", draft.interpreter


def _passed_over(
    lines: _Lines, dialect: Dialect | None, taken: _Effects, dialects: Sequence[Dialect]
) -> Iterator[str]:
    """Notices of the directives that count only as comments. A scheduler skips them silently."""
    head = len(_head(lines))
    known, first = {each.prefix for each in dialects}, dict[tuple[str, str], int]()
    for number, line in lines:
        if number in taken or not (found := _ANY_DIRECTIVE.match(line.lstrip())):
            continue
        if dialect and found[0] != dialect.prefix and number <= head:
            first.setdefault((found[0], f"the {dialect.prefix} lines were read instead"), number)
        elif found[0] in known:
            why = "they are indented" if number <= head else "they follow the first command"
            first.setdefault((found[0], why), number)
    for (prefix, why), number in first.items():
        yield f"the {prefix} lines from line {number} on are only comments, as {why}"


def _with_interpreter(text: str, draft: ScriptDraft) -> str:
    first, _, rest = text.partition("\n") if text.startswith("#!") else ("", "", text)
    if draft.interpreter and first[2:].strip() != draft.interpreter:
        return f"#!{draft.interpreter}\n{rest}"
    return text


def _overridden(draft: ScriptDraft, dialect: Dialect | None, script: str) -> Job:
    """The job that the directives describe. Each field that the request itself set wins."""
    job, said = draft.job, dict(draft.fields)
    own = {
        member.name: value
        for member in attrs.fields(Job)
        if (value := getattr(job, member.name)) != getattr(_UNSET, member.name)
    }
    given = (*job.environment, *job.secret_environment)
    taken = {*own, *(f"environment.{name}" for name in given)}
    directed = {name: value for name, value in draft.environment.items() if name not in given}
    fields: dict[str, Any] = {
        **said,
        **_directory(job, said.get("working_directory")),
        **{name: value for name, value in own.items() if name != "relative_to"},
        "name": draft.name,
        "environment": {**directed, **job.environment},
        "secret_environment": {**said.get("secret_environment", {}), **job.secret_environment},
        "patterns": sorted({*job.patterns, *(draft.patterns - taken)}),
        "native": _native(draft, dialect),
        "surroundings": draft.surroundings,
        "script": script,
        "script_name": None,
        "submit_directory": None,
        "ignore_directives": job.ignore_directives or dialect is not None,
    }
    try:
        fields["resources"] = Resources(**draft.resources).overlaid(job.resources)
        return Job(**fields)
    except InvalidRequest as error:
        raise type(error)(f"in the script's directives, {error}", error.names) from None


def _native(draft: ScriptDraft, dialect: Dialect | None) -> dict[str, Mapping[str, str]]:
    native = dict(draft.job.native)
    if dialect and draft.native:
        native[dialect.name] = {**draft.native, **native.get(dialect.name, {})}
    return native


def _directory(job: Job, named: str | None) -> dict[str, Any]:
    """With no directory to start from, a script's relative one starts where a login does."""
    if job.working_directory:
        return {"relative_to": job.relative_to}
    if named and named.partition("/")[0] == "~":
        path: str | None = named[1:].lstrip("/") or "."
    else:
        path = posixpath.join(job.submit_directory or "", named) if named else job.submit_directory
    in_home = {"working_directory": "HOME"} if path and not path.startswith("/") else {}
    return {"working_directory": path, "relative_to": {**job.relative_to, **in_home}}
