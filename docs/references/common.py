"""Finding the project's plugins, reading docstrings, and writing Markdown."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
_PLUGINS = {f"besgate-{page.parent.name}" for page in ROOT.glob("plugins/*/README.md")}


def own_entry_points(group: str) -> list[EntryPoint]:
    """Without those of the examples, or of anything else that happens to be installed."""
    found = (
        e for e in entry_points(group=group) if e.dist and e.dist.name in {"besgate", *_PLUGINS}
    )
    return sorted(found, key=lambda entry: entry.name)


def plugin_link(module: str) -> str | None:
    """To the page of the plugin that has this module, unless the core has it."""
    name = module.partition(".")[0].replace("_", "-")
    return (
        f"[{name}](../plugins/{name.removeprefix('besgate-')}/README.md)"
        if name in _PLUGINS
        else None
    )


def definition(member: Any) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef:
    (node,) = ast.parse(inspect.getsource(member)).body
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    return node


def attribute_docs(cls: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> dict[str, str]:
    """The string after each attribute, which Python itself does not keep."""
    return {
        ast.unparse(member.target): one_line(ast.literal_eval(following.value))
        for member, following in zip(cls.body, cls.body[1:], strict=False)
        if isinstance(member, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def first_sentence(text: str | None) -> str:
    return one_line((text or "").partition("\n\n")[0]).partition(". ")[0].removesuffix(".")


def table(heading: Iterable[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    titles = list(heading)
    for cells in (titles, ["---"] * len(titles), *rows):
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    yield ""
