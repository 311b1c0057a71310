"""The forms that an element's content can have, each with how it is read and written."""

import base64
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from attrs import frozen

from besgate.jsdl import xml
from besgate.jsdl.xml import Element, add
from besgate.model import (
    Creation,
    FileSystem,
    Staging,
    StagingCredential,
    Substitution,
    Surroundings,
    codec,
    printable,
)

JSDL = "http://schemas.ggf.org/jsdl/2005/11/jsdl"
BESGATE = "urn:besgate:jsdl:1"

_UNIQUE_ID = "{http://vcgr.cs.virginia.edu/genesisII/jsdl}unique-id"
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_WSSE = "http://docs.oasis-open.org/wss/2004/01/oasis-200401-wss-wssecurity-secext-1.0.xsd"
_CREDENTIAL = "http://schemas.ogf.org/hpcp/2007/11/ac"
# The profile's, its older date, the one that UNICORE also reads, and BES++'s misspelling.
_CREDENTIAL_SPELLINGS = (
    _CREDENTIAL,
    "http://schemas.ogf.org/hpcp/2007/01/ac",
    "http://schemas.ogf.org/hpcp/2007/01/fs",
    "http://schemas.org.org/hpcp/2007/11/ac",
)
_OWN_SECRETS = {
    "BearerToken": "token",
    "PrivateKey": "private_key",
    "HostKey": "host_key",
    "Proxy": "proxy",
}

Refuse = Callable[[Element], None]


@frozen
class Form:
    read: Callable[[Element, Refuse], object]
    """The element's value. It gives `Refuse` each child that cannot be honoured."""
    write: Callable[[Element, Any], None] = xml.fill


def _form(
    read: Callable[[Element], object], write: Callable[[Element, Any], None] = xml.fill
) -> Form:
    """One that has no children to refuse."""
    return Form(lambda element, _: read(element), write)


def _read_path(element: Element) -> str:
    return xml.text(element) if element.get(_XML_SPACE) == "preserve" else xml.token(element)


def _write_path(element: Element, path: str) -> None:
    element.text = path
    if path != path.strip():
        element.set(_XML_SPACE, "preserve")


def _read_script(element: Element) -> str:
    text = xml.text(element)
    if (encoding := xml.attribute(element, "encoding")) is None:
        return text
    if encoding != "base64":
        raise xml.invalid(element, f"can have the encoding base64, but not {encoding!r:.60}")
    try:
        content = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise xml.invalid(element, "is not base64") from None
    return content.decode(errors="surrogateescape")


def _write_script(element: Element, script: str) -> None:
    if script != printable(script):
        element.set("encoding", "base64")
        script = base64.b64encode(codec.script_bytes(script)).decode()
    element.text = script


@frozen
class _Span:
    """The whole numbers from `low` to `high`. None is an open end."""

    low: int | None
    high: int | None

    @property
    def empty(self) -> bool:
        return self.high is not None and self.high < max(self.low or 1, 1)


def _asked(element: Element) -> list[_Span]:
    """The parts whose union a RangeValue allows."""
    if spans := [span for span in _spans(element) if not span.empty]:
        return spans
    raise xml.invalid(element, "allows no whole number of 1 or more")


def _ends(spans: list[_Span]) -> list[int]:
    """The numbers that are written. A RangeValue that has none asks for nothing."""
    return [end for span in spans for end in (span.low, span.high) if end is not None and end > 0]


def _count(element: Element) -> int | None:
    spans = _asked(element)
    return min(max(span.low or 1, 1) for span in spans) if _ends(spans) else None


def _amount(element: Element) -> int | None:
    """Not the least that it allows: "at most 4 GiB" is not well served by one byte."""
    return min(_ends(_asked(element)), default=None)


def _ceiling(element: Element) -> int | None:
    spans = _asked(element)
    return max(_ends(spans)) if any(span.high for span in spans) else None


def parse_limit(element: Element, at_most: int | None = None) -> int | None:
    """The number in a RangeValue that a job is ended at: the most that it writes.

    If that is over `at_most`, it is the most up to there that the range allows, if it has any.
    """
    most = max(_ends(spans := _asked(element)), default=None)
    if not (most and at_most and most > at_most):
        return most
    fitting = (span for span in spans if (span.low or 1) <= at_most)
    return max((min(span.high or at_most, at_most) for span in fitting), default=most)


def _number(element: Element, value: str | None = None) -> float:
    written = xml.token(element) if value is None else value
    try:
        parsed = float(written)
    except ValueError:
        parsed = math.nan
    if math.isnan(parsed):
        raise xml.invalid(element, f"needs a number, not {written!r:.60}")
    return parsed


def _whole(element: Element) -> int:
    if not (number := _number(element)).is_integer():
        raise xml.invalid(element, f"needs a whole number, not {number}")
    return int(number)


def _spans(element: Element) -> Iterator[_Span]:
    if not len(element):
        raise xml.invalid(element, "needs Exact, LowerBoundedRange, UpperBoundedRange or Range")
    for part in xml.children(element):
        namespace, name = xml.split(part)
        match name if namespace == JSDL else None:
            case "LowerBoundedRange":
                yield _Span(_bound(part, 1), None)
            case "UpperBoundedRange":
                yield _Span(None, _bound(part, -1))
            case "Exact":
                yield from _exact(part)
            case "Range":
                bounds = {xml.split(bound): bound for bound in xml.children(part)}
                lower, upper = (JSDL, "LowerBound"), (JSDL, "UpperBound")
                if len(part) != 2 or set(bounds) != {lower, upper}:
                    raise xml.invalid(part, "needs one LowerBound and one UpperBound")
                yield _Span(_bound(bounds[lower], 1), _bound(bounds[upper], -1))
            case _:
                raise xml.invalid(element, f"cannot hold {xml.describe(part)}")


def _exact(part: Element) -> Iterator[_Span]:
    value, epsilon = _number(part), _number(part, xml.attribute(part, "epsilon") or "0")
    if math.isfinite(value) and abs((nearest := max(round(value), 1)) - value) <= epsilon:
        yield _Span(nearest, nearest)


def _bound(part: Element, inward: int) -> int | None:
    """The first whole number inside the bound; `inward` is the direction of the inside."""
    value = _number(part)
    if math.isinf(value):
        if value * inward > 0:
            raise xml.invalid(part, "leaves no number in the range")
        return None
    whole = math.ceil(value) if inward > 0 else math.floor(value)
    exclusive = xml.boolean(part, xml.attribute(part, "exclusiveBound") or "false")
    return whole + inward if exclusive and whole == value else whole


def _write_range(element: Element, number: int) -> None:
    add(element, f"{{{JSDL}}}Exact", number)


TEXT = _form(xml.text)  # exactly as it is
SCRIPT = _form(_read_script, _write_script)  # likewise, or any bytes with encoding="base64"
NAME = _form(xml.token)  # trimmed
PATH = _form(_read_path, _write_path)  # trimmed, unless xml:space="preserve"
FLAG = _form(xml.boolean)
WHOLE = _form(_whole)  # a whole number
SIGNED = _form(xml.integer)  # that may be negative
TIME = _form(xml.moment, lambda element, time: xml.fill(element, time.isoformat()))
REMARK = _form(lambda _: None)  # it is for the document's readers, and asks for nothing
# RangeValues, each of which stands for one number:
COUNT = _form(_count, _write_range)
AMOUNT = _form(_amount, _write_range)  # that must be there
ALLOWANCE = _form(parse_limit, _write_range)  # that must be there, and is also a limit
CEILING = _form(_ceiling)  # that is only a limit


def _read_staging(element: Element, refuse: Refuse) -> Staging:
    values: dict[str, Any] = {}
    seen = set()
    for child in xml.children(element):
        namespace, name = xml.split(child)
        if name in seen:
            raise xml.invalid(child, "is given twice")
        seen.add(name)
        match name if namespace == JSDL else None:
            case "FileName":
                values["file"] = xml.token(child)
            case "FilesystemName":
                values["file_system"] = xml.token(child) or None
            case "CreationFlag":
                values["creation"] = _creation(child)
            case "DeleteOnTermination":
                values["delete"] = xml.boolean(child)
            case "Source" | "Target":
                values[name.lower()] = _uri(child, refuse)
            case "AlwaysStageOut" if xml.boolean(child) in (True, False):
                pass  # Genesis II's. Targets are always staged out.
            case "HandleAsArchive" if not xml.boolean(child):
                pass
            case None if name == "Credential" and namespace in _CREDENTIAL_SPELLINGS:
                values["credential"] = _credential(child, refuse)
            case None if (namespace, name) == (BESGATE, "Link"):
                values["link"] = xml.boolean(child)
            case _:
                refuse(child)
    if "file" not in values:
        raise xml.invalid(element, "needs a FileName")
    if values.get("file_system"):  # as in `filesystemName`, a path begins at its mount point
        values["file"] = values["file"].lstrip("/") or "."
    with xml.blaming(element):
        return Staging(**values)


def _creation(element: Element) -> Creation:
    by_lower = {flag.lower(): flag for flag in Creation}
    if (word := xml.token(element)).lower() not in by_lower:
        raise xml.invalid(element, f"is not valid; {codec.suggest(word[:40], map(str, Creation))}")
    return by_lower[word.lower()]


def _uri(end: Element, refuse: Refuse) -> str | None:
    uris = []
    for child in xml.children(end):
        # To ARC, a plain name means that the client will upload the file.
        if child.tag == f"{{{JSDL}}}URI" and not re.fullmatch(r"[\w./-]+", xml.token(child)):
            uris.append(xml.token(child))
        else:
            refuse(child)
    if len(uris) > 1:
        raise xml.invalid(end, "has more than one URI")
    return next(iter(uris), None) or None


def _credential(element: Element, refuse: Refuse) -> StagingCredential | None:
    values = {}
    for child in xml.children(element):
        if child.tag == f"{{{_WSSE}}}UsernameToken":
            for name, key in (("Username", "user"), ("Password", "password")):
                if (part := child.find(f"{{{_WSSE}}}{name}")) is None:
                    continue
                if (xml.attribute(part, "Type") or "").strip().endswith("PasswordDigest"):
                    raise xml.invalid(part, "must be PasswordText, as it is sent on to the server")
                values[key] = xml.token(part)
        elif own := _OWN_SECRETS.get(xml.local_name(child)):  # UNICORE has a BearerToken too
            values[own] = xml.token(child)
        else:
            refuse(child)
    given = {key: value for key, value in values.items() if value}
    return StagingCredential(**given) if given else None


def _write_staging(element: Element, entry: Staging) -> None:
    add(element, f"{{{JSDL}}}FileName", entry.file)
    if entry.file_system:
        add(element, f"{{{JSDL}}}FilesystemName", entry.file_system)
    add(element, f"{{{JSDL}}}CreationFlag", entry.creation.value)
    add(element, f"{{{JSDL}}}DeleteOnTermination", entry.delete)
    for name, uri in (("Source", entry.source), ("Target", entry.target)):
        if uri:
            add(add(element, f"{{{JSDL}}}{name}"), f"{{{JSDL}}}URI", uri)
    if entry.link:
        add(element, f"{{{BESGATE}}}Link", entry.link)
    if credential := entry.credential:
        holder = add(element, f"{{{_CREDENTIAL}}}Credential")
        if credential.user or credential.password:
            token = add(holder, f"{{{_WSSE}}}UsernameToken")
            add(token, f"{{{_WSSE}}}Username", credential.user or "")
            add(token, f"{{{_WSSE}}}Password", credential.password or "")
        for name, key in _OWN_SECRETS.items():
            if value := getattr(credential, key):
                add(holder, f"{{{BESGATE}}}{name}", value)


def _read_file_system(element: Element, refuse: Refuse) -> FileSystem:
    values: dict[str, Any] = {}
    forms = {"Description": REMARK, "FileSystemType": NAME, "MountPoint": PATH}
    for child in xml.children(element):
        namespace, name = xml.split(child)
        if namespace != JSDL or name not in forms:
            refuse(child)
        elif name in values:
            raise xml.invalid(child, "is given twice")
        elif (xml.attribute(child, "filesystemName") or "").strip():
            raise xml.invalid(child, "cannot have a filesystemName")
        else:
            values[name] = forms[name].read(child, refuse) or None
    name = xml.required_attribute(element, "name")
    kind, mount_point = values.get("FileSystemType"), values.get("MountPoint")
    unique_id = (xml.attribute(element, "unique-id") or "").strip() or None
    with xml.blaming(element):
        return FileSystem(name, kind=kind, unique_id=unique_id, mount_point=mount_point)


def _write_file_system(element: Element, system: FileSystem) -> None:
    element.set("name", system.name)
    if system.unique_id:
        element.set(_UNIQUE_ID, system.unique_id)
    for name, text in (("FileSystemType", system.kind), ("MountPoint", system.mount_point)):
        if text:
            add(element, f"{{{JSDL}}}{name}", text)


_LIMIT, _EXPORTED = f"{{{BESGATE}}}Limit", f"{{{BESGATE}}}Exported"
# The children that appear at most once, in the schema's order, each with its field and its reader.
_SINGLE: Mapping[str, tuple[str, Callable[[Element], object]]] = {
    f"{{{BESGATE}}}Account": ("account", xml.token),
    f"{{{BESGATE}}}Variables": ("variables", lambda element: "".join(xml.text(element).split())),
    f"{{{BESGATE}}}Umask": ("umask", xml.integer),
    f"{{{BESGATE}}}Group": ("group", xml.token),
    f"{{{BESGATE}}}Host": ("host", xml.token),
    f"{{{BESGATE}}}ScriptPath": ("script_path", xml.text),
    f"{{{BESGATE}}}AllVariables": ("all_variables", xml.boolean),
    f"{{{BESGATE}}}Login": ("login", xml.boolean),
}


def _read_surroundings(element: Element) -> Surroundings:
    values: dict[str, Any] = {"limits": {}, "exported": []}
    for child in xml.children(element):
        if child.tag == _EXPORTED:
            values["exported"].append(xml.token(child))
        elif child.tag == _LIMIT:
            if (name := xml.required_attribute(child, "name")) in values["limits"]:
                raise xml.invalid(child, f"gives {name!r:.60} a second value")
            values["limits"][name] = xml.integer(child)
        elif child.tag in _SINGLE:
            field, read = _SINGLE[str(child.tag)]
            if field in values:
                raise xml.invalid(child, "is given twice")
            values[field] = read(child)
        else:
            raise xml.invalid(child, "does not belong in Surroundings")
    if "account" not in values:
        raise xml.invalid(element, "needs an Account")
    with xml.blaming(element):
        return Surroundings(**values)


def _write_surroundings(element: Element, surroundings: Surroundings) -> None:
    values = codec.dump(surroundings, defaults=False)
    for tag, (field, _) in _SINGLE.items():
        if field in values:
            add(element, tag, values[field])
    for name, limit in surroundings.limits.items():
        add(element, _LIMIT, limit, name=name)
    for name in surroundings.exported:
        add(element, _EXPORTED, name)


def _read_parameter(element: Element) -> str | list[str]:
    if not len(element):
        return xml.token(element)
    return [xml.text(value) for value in _own_children(element, "Value")]


def _write_parameter(element: Element, values: str | tuple[str, ...]) -> None:
    if isinstance(values, str):
        element.text = values
    else:
        for value in values:
            add(element, f"{{{BESGATE}}}Value", value)


def _read_substitution(element: Element) -> Substitution:
    tokens = {t.get("name", ""): xml.text(t) for t in _own_children(element, "Token")}
    with xml.blaming(element):
        return Substitution(element.get("file", ""), tokens, file_system=element.get("fileSystem"))


def _write_substitution(element: Element, substitution: Substitution) -> None:
    element.set("file", substitution.file)
    if substitution.file_system:
        element.set("fileSystem", substitution.file_system)
    for token, value in substitution.tokens.items():
        add(element, f"{{{BESGATE}}}Token", value, name=token)


def _own_children(parent: Element, name: str) -> list[Element]:
    if any(child.tag != f"{{{BESGATE}}}{name}" for child in xml.children(parent)):
        raise xml.invalid(parent, f"can hold only {name} elements")
    return list(parent)


STAGING = Form(_read_staging, _write_staging)
FILE_SYSTEM = Form(_read_file_system, _write_file_system)
SURROUNDINGS = _form(_read_surroundings, _write_surroundings)
PARAMETER = _form(_read_parameter, _write_parameter)
SUBSTITUTION = _form(_read_substitution, _write_substitution)
