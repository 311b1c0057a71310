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
_URI, _PLAIN_NAME = f"{{{JSDL}}}URI", re.compile(r"[\w./-]+")
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_WSSE = "http://docs.oasis-open.org/wss/2004/01/oasis-200401-wss-wssecurity-secext-1.0.xsd"
_CREDENTIAL = "http://schemas.ogf.org/hpcp/2007/11/ac"
# Its older date, the one that UNICORE also reads, and BES++'s misspelling.
_CREDENTIAL_SPELLINGS = (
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
_CREATIONS = {flag.lower(): flag for flag in Creation}

Refuse = Callable[[Element], None]
_Write = Callable[[Element, Any], None]


@frozen
class Form:
    read: Callable[[Element, Refuse], object]
    """The element's value. It gives `Refuse` each child that cannot be honoured."""
    write: _Write = xml.fill


def _form(read: Callable[[Element], object], write: _Write = xml.fill) -> Form:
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


_Span = tuple[Any, Any]
"""The whole numbers from one to the other. An open end is infinite."""


def _asked(element: Element) -> list[_Span]:
    """The parts whose union a RangeValue allows."""
    if spans := [(low, high) for low, high in _spans(element) if high >= max(low, 1)]:
        return spans
    raise xml.invalid(element, "allows no whole number of 1 or more")


def _ends(spans: list[_Span]) -> list[int]:
    """The numbers that are written. A RangeValue that has none asks for nothing."""
    return [end for span in spans for end in span if 0 < end < math.inf]


def _count(element: Element) -> int | None:
    return max(min(spans)[0], 1) if _ends(spans := _asked(element)) else None


def _amount(element: Element) -> int | None:
    """Not the least that it allows: "at most 4 GiB" is not well served by one byte."""
    return min(_ends(_asked(element)), default=None)


def _ceiling(element: Element) -> int | None:
    spans = _asked(element)
    return max(_ends(spans)) if any(high < math.inf for _, high in spans) else None


def parse_limit(element: Element, at_most: int | None = None) -> int | None:
    """The number in a RangeValue that a job is ended at: the most that it writes.

    If that is over `at_most`, it is the most up to there that the range allows, if it has any.
    """
    most = max(_ends(spans := _asked(element)), default=None)
    if not (most and at_most and most > at_most):
        return most
    return max((min(high, at_most) for low, high in spans if low <= at_most), default=most)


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
                yield _bound(part, 1), math.inf
            case "UpperBoundedRange":
                yield -math.inf, _bound(part, -1)
            case "Exact":
                value, epsilon = _number(part), _number(part, xml.attribute(part, "epsilon") or "0")
                if math.isfinite(value) and abs((near := max(round(value), 1)) - value) <= epsilon:
                    yield near, near
            case "Range":
                bounds = {xml.split(bound): bound for bound in xml.children(part)}
                lower, upper = (JSDL, "LowerBound"), (JSDL, "UpperBound")
                if len(part) != 2 or set(bounds) != {lower, upper}:
                    raise xml.invalid(part, "needs one LowerBound and one UpperBound")
                yield _bound(bounds[lower], 1), _bound(bounds[upper], -1)
            case _:
                raise xml.invalid(element, f"cannot hold {xml.describe(part)}")


def _bound(part: Element, inward: int) -> float:
    """The first whole number inside the bound; `inward` is the direction of the inside."""
    value = _number(part)
    if math.isinf(value):
        if value * inward > 0:
            raise xml.invalid(part, "leaves no number in the range")
        return value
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


_Fields = Mapping[object, tuple[str, Form]]
"""By their tags, the children that appear once at most, each with its field and its form."""


def _read_fields(element: Element, fields: _Fields, other: Refuse) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for child in xml.children(element):
        if (known := fields.get(child.tag)) is None:
            other(child)
        elif known[0] in values:
            raise xml.invalid(child, "is given twice")
        else:
            values[known[0]] = known[1].read(child, other)
    return values


def _write_fields(element: Element, fields: _Fields, values: Mapping[str, Any]) -> None:
    for tag, (field, form) in fields.items():
        if field in values:
            form.write(add(element, str(tag)), values[field])


def _read_staging(element: Element, refuse: Refuse) -> Staging:
    values = _read_fields(element, _READ_IN_STAGING, refuse)
    values.pop("always", None)  # targets are always staged out
    if values.pop("archive", False):
        refuse(element.findall(f"{{{JSDL}}}HandleAsArchive")[0])
    if "file" not in values:
        raise xml.invalid(element, "needs a FileName")
    if values.get("file_system"):  # as in `filesystemName`, a path begins at its mount point
        values["file"] = values["file"].lstrip("/") or "."
    with xml.blaming(element):
        return Staging(**values)


def _creation(element: Element) -> Creation:
    if (word := xml.token(element)).lower() not in _CREATIONS:
        raise xml.invalid(element, f"is not valid; {codec.suggest(word[:40], map(str, Creation))}")
    return _CREATIONS[word.lower()]


def _uri(end: Element, refuse: Refuse) -> str | None:
    uri = _read_fields(end, {_URI: ("uri", NAME)}, refuse).get("uri")
    if uri and _PLAIN_NAME.fullmatch(uri):  # to ARC, that means that the client will upload it
        refuse(end.findall(_URI)[0])
        return None
    return uri or None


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


def _write_credential(element: Element, credential: StagingCredential) -> None:
    if credential.user or credential.password:
        token = add(element, f"{{{_WSSE}}}UsernameToken")
        add(token, f"{{{_WSSE}}}Username", credential.user or "")
        add(token, f"{{{_WSSE}}}Password", credential.password or "")
    for name, key in _OWN_SECRETS.items():
        if value := getattr(credential, key):
            add(element, f"{{{BESGATE}}}{name}", value)


def _write_staging(element: Element, entry: Staging) -> None:
    values = {field: value for field, _ in _IN_STAGING.values() if (value := getattr(entry, field))}
    _write_fields(element, _IN_STAGING, values | {"delete": entry.delete})


_OPTIONAL_NAME = _form(lambda element: xml.token(element) or None)
_END = Form(_uri, lambda element, uri: xml.fill(add(element, _URI), uri))
_LOGIN = "credential", Form(_credential, _write_credential)
_IN_STAGING: _Fields = {
    f"{{{JSDL}}}FileName": ("file", NAME),
    f"{{{JSDL}}}FilesystemName": ("file_system", _OPTIONAL_NAME),
    f"{{{JSDL}}}CreationFlag": ("creation", _form(_creation)),
    f"{{{JSDL}}}DeleteOnTermination": ("delete", FLAG),
    f"{{{JSDL}}}Source": ("source", _END),
    f"{{{JSDL}}}Target": ("target", _END),
    f"{{{BESGATE}}}Link": ("link", FLAG),
    f"{{{_CREDENTIAL}}}Credential": _LOGIN,
}
_READ_IN_STAGING: _Fields = {
    **_IN_STAGING,
    **{f"{{{namespace}}}Credential": _LOGIN for namespace in _CREDENTIAL_SPELLINGS},
    f"{{{JSDL}}}AlwaysStageOut": ("always", FLAG),  # these two are Genesis II's
    f"{{{JSDL}}}HandleAsArchive": ("archive", FLAG),
}
_IN_FILE_SYSTEM: _Fields = {
    f"{{{JSDL}}}FileSystemType": ("kind", NAME),
    f"{{{JSDL}}}Description": ("remark", REMARK),
    f"{{{JSDL}}}MountPoint": ("mount_point", PATH),
}


def _read_file_system(element: Element, refuse: Refuse) -> FileSystem:
    values = _read_fields(element, _IN_FILE_SYSTEM, refuse)
    for child in (
        each for each in element if (xml.attribute(each, "filesystemName") or "").strip()
    ):
        raise xml.invalid(child, "cannot have a filesystemName")
    values["name"] = xml.required_attribute(element, "name")
    values["unique_id"] = (xml.attribute(element, "unique-id") or "").strip()
    with xml.blaming(element):
        return FileSystem(**{field: value for field, value in values.items() if value})


def _write_file_system(element: Element, system: FileSystem) -> None:
    element.set("name", system.name)
    if system.unique_id:
        element.set(_UNIQUE_ID, system.unique_id)
    _write_fields(element, _IN_FILE_SYSTEM, codec.dump(system, defaults=False))


_LIMIT, _EXPORTED = f"{{{BESGATE}}}Limit", f"{{{BESGATE}}}Exported"
_IN_SURROUNDINGS: _Fields = {
    f"{{{BESGATE}}}Account": ("account", NAME),
    f"{{{BESGATE}}}Variables": ("variables", _form(lambda each: "".join(xml.text(each).split()))),
    f"{{{BESGATE}}}Umask": ("umask", SIGNED),
    f"{{{BESGATE}}}Group": ("group", NAME),
    f"{{{BESGATE}}}Host": ("host", NAME),
    f"{{{BESGATE}}}ScriptPath": ("script_path", TEXT),
    f"{{{BESGATE}}}AllVariables": ("all_variables", FLAG),
    f"{{{BESGATE}}}Login": ("login", FLAG),
}


def _read_surroundings(element: Element) -> Surroundings:
    limits, exported = dict[str, int](), list[str]()

    def read_repeated(child: Element) -> None:
        if child.tag == _EXPORTED:
            exported.append(xml.token(child))
        elif child.tag != _LIMIT:
            raise xml.invalid(child, "does not belong in Surroundings")
        elif (name := xml.required_attribute(child, "name")) in limits:
            raise xml.invalid(child, f"gives {name!r:.60} a second value")
        else:
            limits[name] = xml.integer(child)

    if "account" not in (values := _read_fields(element, _IN_SURROUNDINGS, read_repeated)):
        raise xml.invalid(element, "needs an Account")
    with xml.blaming(element):
        return Surroundings(**values, limits=limits, exported=exported)


def _write_surroundings(element: Element, surroundings: Surroundings) -> None:
    _write_fields(element, _IN_SURROUNDINGS, codec.dump(surroundings, defaults=False))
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
