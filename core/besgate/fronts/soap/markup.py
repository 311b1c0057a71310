"""Replies are written as text, which is several times quicker than building a tree.

Whatever is not our own constant or a number goes in through these functions, and so stays text.
"""

from collections.abc import Iterable, Iterator

from lxml import etree

from besgate.fronts.soap.names import BES, BESGATE, JSDL, SOAP11, WSA, XSI
from besgate.jsdl.xml import Element
from besgate.model import printable

PREFIXES = {
    "soap": SOAP11.uri,  # also in a 1.2 reply, as BES's per-activity faults are 1.1's
    "wsa": WSA.uri,
    "bes": BES.uri,
    "besgate": BESGATE.uri,
    "jsdl": JSDL.uri,
    "xsi": XSI.uri,
}
DECLARATIONS = "".join(f' xmlns:{prefix}="{uri}"' for prefix, uri in PREFIXES.items())


def escaped(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # A parser would read a bare carriage return as a line feed.
    return text if text.isprintable() else printable(text).replace("\r", "&#13;")


def quoted(text: str) -> str:
    """As an attribute's value, with its quotes."""
    value = escaped(text).replace('"', "&quot;").replace("\n", "&#10;").replace("\t", "&#9;")
    return f'"{value}"'


def leaf(name: str, content: object) -> str:
    """An element that holds a string, a number or a boolean. For None there is no element."""
    if content is None:
        return ""
    text = str(content).lower() if isinstance(content, bool) else escaped(str(content))
    return f"<{name}>{text}</{name}>"


def around(name: str, pieces: Iterable[str], attributes: str = "") -> Iterator[str]:
    """An element that holds these pieces of XML."""
    yield f"<{name}{attributes}>"
    yield from pieces
    yield f"</{name}>"


def written(element: Element) -> str:
    """An element that a plugin has made."""
    return etree.tostring(element, encoding="utf-8", with_tail=False).decode()
