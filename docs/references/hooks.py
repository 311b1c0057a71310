"""The hooks, and then the classes and functions that they use, from their source."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

from besgate import hookspecs
from besgate.hookspecs import hooks as specifications
from references.common import attribute_docs, definition, first_sentence, one_line, table

_HELPERS = {
    name: member
    for name in hookspecs.__all__
    if (inspect.isclass(member := getattr(hookspecs, name)) or inspect.isfunction(member))
    and member.__module__.startswith("besgate.")
}


# By the last part of a module's name. Any other module of the package goes by its docstring.
_TOPICS = {
    "context": "Background work",
    "dialects": "Reading batch scripts",
    "filters": "JSDL filters",
    "identities": "Logins and the map",
    "job_files": "REST and SOAP operations",
    "policy": "Admission and activation",
    "posix_batch": "Reading batch scripts",
    "rest": "REST and SOAP operations",
    "script_draft": "Reading batch scripts",
    "site": "Settings",
    "soap": "REST and SOAP operations",
    "staging": "Staging",
    "states": "State models",
    "terms": "Filter terms",
}


def lines() -> Iterator[str]:
    hooks = {name: f for name, f in vars(specifications).items() if name.startswith("besgate_")}
    index = ((_link(name), first_sentence(hook.__doc__)) for name, hook in hooks.items())
    yield from table(("Hook", "What it must do"), index)
    yield "## Hooks\n"
    for name, hook in hooks.items():
        yield from _entry(name, hook)

    topics: dict[str, list[str]] = {}
    for name in sorted(_HELPERS, key=_place):
        module = sys.modules[_HELPERS[name].__module__]
        is_own = module.__name__.startswith(hookspecs.__name__)
        title = _TOPICS.get(module.__name__.rpartition(".")[2], first_sentence(module.__doc__))
        topics.setdefault(title if is_own else "JSDL and XML", []).append(name)
    for title, names in topics.items():
        yield f"## {title}\n"
        for name in names:
            yield from _entry(name, _HELPERS[name])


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
