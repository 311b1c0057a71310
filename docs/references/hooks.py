"""The four families of plugins, the other hooks, and the classes and functions that those use."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from besgate import hookspecs
from besgate.hookspecs import hooks as specifications
from references.common import ROOT, attribute_docs, definition, first_sentence, one_line, table

_HELPERS = {
    name: member
    for name in hookspecs.__all__
    if (inspect.isclass(member := getattr(hookspecs, name)) or inspect.isfunction(member))
    and member.__module__.startswith("besgate.")
}


class _Family(NamedTuple):
    title: str
    purpose: str
    hook: str
    module: str
    """Of its classes and functions."""
    example: str
    suite: str


_FAMILIES = (
    _Family(
        "State models",
        "Name the sub-states that clients see of a job",
        "besgate_state_models",
        "states",
        "besgate-plain-states",
        "StateModelSuite",
    ),
    _Family(
        "JSDL filters",
        "Turn a job's requirements into a scheduler's options",
        "besgate_jsdl_filter",
        "filters",
        "besgate-local-qos",
        "JsdlFilterSuite",
    ),
    _Family(
        "Filter terms",
        "Select jobs and nodes in SOAP, REST and the CLI",
        "besgate_filter_terms",
        "terms",
        "besgate-exit-code",
        "JobTermSuite",
    ),
    _Family(
        "Staging protocols",
        "Copy a job's files in and out by a URI scheme",
        "besgate_staging_protocols",
        "staging",
        "besgate-gzip",
        "StagingSuite",
    ),
)
# By the last part of a module's name. Any other module of the package goes by its docstring.
_TOPICS = {
    "dialects": "Reading batch scripts",
    "identities": "Logins and the map",
    "operations": "REST and SOAP operations",
    "posix_batch": "Reading batch scripts",
    "session": "Sessions",
    "site": "Settings and background work",
    **{family.module: family.title for family in _FAMILIES},
}
_ADMISSION = ("ActivationFilter", "Applicant", "Rewrite", "Submitter", "reads")
_MAX_SHOWN_LINES = 30


def lines() -> Iterator[str]:
    hooks = {name: f for name, f in vars(specifications).items() if name.startswith("besgate_")}
    topics: dict[str, list[str]] = {}
    for name in sorted(_HELPERS, key=_place):
        topics.setdefault(_topic(name), []).append(name)

    yield from table(("Family", "What it is for", "Example", "Suite"), map(_row, _FAMILIES))
    for family in _FAMILIES:
        yield f"## {family.title}\n"
        yield from _example(family)
        yield from _entry(family.hook, hooks.pop(family.hook))
        for name in topics.pop(family.title):
            yield from _entry(name, _HELPERS[name])

    yield "## Other hooks\n"
    index = ((_link(name), first_sentence(hook.__doc__)) for name, hook in hooks.items())
    yield from table(("Hook", "What it must do"), index)
    for name, hook in hooks.items():
        yield from _entry(name, hook)
    for title, names in topics.items():
        yield f"## {title}\n"
        for name in names:
            yield from _entry(name, _HELPERS[name])


def _row(family: _Family) -> tuple[str, ...]:
    section = f"[{family.title}](#{family.title.lower().replace(' ', '-')})"
    return section, family.purpose, _package(family), f"`{family.suite}`"


def _package(family: _Family) -> str:
    return f"[`{family.example}`](../examples/{family.example})"


def _example(family: _Family) -> Iterator[str]:
    """Its source if that is short, and otherwise its docstring."""
    source = (
        ROOT / "examples" / family.example / f"{family.example.replace('-', '_')}.py"
    ).read_text()
    yield f"{_package(family)} is a whole package, which passes `besgate.testing.{family.suite}`.\n"
    if source.count("\n") <= _MAX_SHOWN_LINES:
        yield f"```python\n{source}```\n"
    else:
        yield f"{one_line(ast.get_docstring(ast.parse(source)))}\n"


def _topic(name: str) -> str:
    module = sys.modules[_HELPERS[name].__module__]
    if not module.__name__.startswith(hookspecs.__name__):
        return "JSDL and XML"
    if name in _ADMISSION:
        return "Admission and activation"
    return _TOPICS.get(module.__name__.rpartition(".")[2], first_sentence(module.__doc__))


def _place(name: str) -> tuple[str, int]:
    """A module's docstrings are written to be read from the top down."""
    return _HELPERS[name].__module__, inspect.getsourcelines(_HELPERS[name])[1]


def _link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def _entry(name: str, member: Any) -> Iterator[str]:
    node = definition(member)
    node.name = name  # as it is exported
    yield f"### `{name}`\n"
    if not isinstance(node, ast.ClassDef):
        declarations = [_signature(node)]
        yield f"`{declarations[0]}`\n"
    else:
        declarations = []
        if bases := [_link(base) for base in map(ast.unparse, node.bases) if base in _HELPERS]:
            yield f"A subclass of {', '.join(bases)}."
    if text := ast.get_docstring(node):
        yield f"{text}\n"
    if isinstance(node, ast.ClassDef) and (members := dict(_members(node))):
        for title, text in members.items():
            yield f"- `{title}`" + (f"<br>\n  {text}" if text else "")
        yield ""
        declarations += members
    used = dict.fromkeys(re.findall(r"\b[A-Z]\w+", " ".join(declarations)))
    if links := [_link(other) for other in used if other in _HELPERS and other != name]:
        yield f"See {', '.join(links)}.\n"


def _signature(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    arguments = ast.unparse(function.args).removeprefix("self").removeprefix(", ")
    returns = ast.unparse(function.returns).strip("'") if function.returns else "None"
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return f"{function.name}: {returns}"
    keyword = "async " if isinstance(function, ast.AsyncFunctionDef) else ""
    return f"{keyword}{function.name}({arguments.replace('=', ' = ')}) -> {returns}"


def _members(cls: ast.ClassDef) -> Iterator[tuple[str, str]]:
    docs = attribute_docs(cls)
    for member in cls.body:
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            name, title, text = member.name, _signature(member), ast.get_docstring(member)
        elif isinstance(member, ast.AnnAssign):
            name = ast.unparse(member.target)
            title, text = f"{name}: {ast.unparse(member.annotation)}", docs.get(name)
        else:
            continue
        if not name.startswith("_"):
            yield title, one_line(text)
