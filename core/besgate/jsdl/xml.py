"""Reading XML that other people wrote: liberal about form, and never reaching beyond the bytes."""

import codecs
import contextlib
import re
import threading
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from lxml import etree

from besgate.model import InvalidRequest, TooLarge

Element = etree._Element

MAX_DEPTH = 256  # libxml2's own limit
MAX_TAGS = 500_000
MAX_ATTRIBUTES = 1000  # of one element; lxml takes the square of that to list them

_SELF_DESCRIBING = re.compile(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|<\?xml[^>]*encoding")
_NO_DTD = "a document with a DTD (<!DOCTYPE ...>) is not accepted"
_SPACE = " \t\r\n"
# By what libxml2 says, which is seldom the cause.
_ADVICE = {
    "Invalid bytes|not proper UTF-8": "save the file as UTF-8, or declare its encoding",
    "EntityRef": "write & as &amp;",
    "StartTag: invalid element name": "write < in text as &lt;",
}


def parse(content: bytes, charset: str | None = None) -> Element:
    """The root element. `charset` is HTTP's, and counts only if the document names none."""
    bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    content = bom + content.removeprefix(bom).lstrip()
    if not content:
        raise InvalidRequest("the document is empty")
    if content.count(b"<") > MAX_TAGS:
        raise TooLarge(f"the document has more than {MAX_TAGS:,} tags")
    try:
        encoding = None if _SELF_DESCRIBING.match(content) else charset
        root = etree.fromstring(content, _parser(encoding, threading.get_ident()))
    except (LookupError, ValueError):
        raise InvalidRequest(f"the character set {charset!r} is unknown") from None
    except etree.XMLSyntaxError as error:
        if b"<!DOCTYPE" in content:
            raise InvalidRequest(_NO_DTD) from None
        if "Excessive depth" in error.msg:
            raise TooLarge(f"the document's depth is over the limit of {MAX_DEPTH}") from None
        problem = _with_advice(error.msg, content)
        raise InvalidRequest(f"the document is not well-formed XML: {problem}") from None
    if root.getroottree().docinfo.internalDTD is not None:
        raise InvalidRequest(_NO_DTD)
    if len(content) > MAX_ATTRIBUTES * len(' a=""') and root.xpath(f"//@*[{MAX_ATTRIBUTES + 1}]"):
        raise TooLarge(f"an element has more than {MAX_ATTRIBUTES:,} attributes")
    return root


@lru_cache
def _parser(encoding: str | None, _thread: int) -> etree.XMLParser:
    """Making one costs as much as a request's parsing. Threads that shared it would take turns."""
    return etree.XMLParser(
        encoding=encoding,
        resolve_entities=False,
        load_dtd=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
        collect_ids=False,
    )


def _with_advice(said: str, content: bytes) -> str:
    # As .NET leaves it when a document was written to a string first.
    if re.match(rb"(?i)<\?xml[^>]*encoding\s*=\s*.utf-?16", content):
        return "it declares UTF-16, and is not saved so; declare UTF-8"
    return next((f"{said}; {fix}" for key, fix in _ADVICE.items() if re.search(key, said)), said)


def split(element: Element) -> tuple[str, str]:
    """The element's namespace and local name."""
    namespace, _, name = str(element.tag).rpartition("}")
    return namespace[1:], name


def local_name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def describe(element: Element) -> str:
    namespace, name = split(element)
    return f"{name} (in {f'namespace {namespace}' if namespace else 'no namespace'})"


def invalid(element: Element, problem: str) -> InvalidRequest:
    """An error to raise. Its message is the element's name and line, and then the `problem`."""
    name = local_name(element)
    return InvalidRequest(f"{name} on line {element.sourceline} {problem}", [name])


@contextlib.contextmanager
def blaming(element: Element) -> Iterator[None]:
    """Around the making of a value from the element, so that its checks' errors give the line."""
    try:
        yield
    except InvalidRequest as error:
        located = invalid(element, f"is not valid: {error}")
        raise type(error)(str(located), located.names) from None


def attribute(element: Element, name: str) -> str | None:
    """An attribute's value or None, in whatever namespace: BES++ puts one where none belongs."""
    if (plain := element.get(name)) is not None or not (pairs := element.items()):
        return plain
    return next((value for key, value in pairs if key.endswith("}" + name)), None)


def required_attribute(element: Element, name: str) -> str:
    """The trimmed value of an attribute, in whatever namespace. Raises `InvalidRequest` if that is
    absent or empty."""
    if not (value := (attribute(element, name) or "").strip(_SPACE)):
        raise invalid(element, f"needs a {name} attribute")
    return value


def children(element: Element) -> list[Element]:
    """The children of an element that must hold no text of its own."""
    members, stray = [], element.text or ""
    for child in element:
        members.append(child)
        if (tail := child.tail) and tail.strip(_SPACE):
            stray += tail
    if stray.strip(_SPACE):
        what = "text" if stray.strip() else "a no-break space or the like"
        raise invalid(element, f"holds {what} where only elements belong")
    return members


def text(element: Element) -> str:
    """An element's text, exactly as it is. Raises `InvalidRequest` if it holds an element."""
    if len(element):
        raise invalid(element, f"holds the element {local_name(element[0])} where text belongs")
    return element.text or ""


def token(element: Element) -> str:
    """An element's text, trimmed. Raises `InvalidRequest` if it holds an element."""
    return text(element).strip(_SPACE)


def boolean(element: Element, value: str | None = None) -> bool:
    """The element's text, or the value of one of its attributes, as a boolean."""
    word = text(element) if value is None else value
    if (truth := word.strip().lower()) not in ("true", "1", "false", "0"):
        raise invalid(element, f"needs true or false, not {word!r:.60}")
    return truth in ("true", "1")


def integer(element: Element) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", digits := token(element)):
        raise invalid(element, f"needs a whole number, not {digits!r:.60}")
    return int(digits)


def moment(element: Element) -> datetime:
    """The time in an element: an xsd:dateTime, in UTC if it has no zone, or an xsd:duration from
    now. Raises `InvalidRequest`."""
    written = token(element)
    parts = r"P(?=.)(?:(\d{1,5})D)?(?:T(?:(\d{1,6})H)?(?:(\d{1,8})M)?(?:(\d{1,9}(?:\.\d+)?)S)?)?"
    if duration := re.fullmatch(parts, written):
        days, hours, minutes, seconds = map(float, duration.groups("0"))
        return datetime.now(UTC) + timedelta(days, seconds, minutes=minutes, hours=hours)
    try:
        time = datetime.fromisoformat(written)
    except ValueError:
        problem = (
            f"needs a time, as 2026-01-31T12:00:00Z, or days and hours, as P1DT12H: {written!r:.60}"
        )
        raise invalid(element, problem) from None
    return time.replace(tzinfo=time.tzinfo or UTC)


def add(parent: Element, tag: str, content: object = None, **attributes: str) -> Element:
    """Append a child and return it. Its `content` can be a string, a number or a boolean."""
    child = etree.SubElement(parent, tag, attributes)
    if content is not None:
        fill(child, content)
    return child


def fill(element: Element, content: object) -> None:
    element.text = str(content).lower() if isinstance(content, bool) else str(content)
