"""The elements with a structure of their own, read and written."""

import re
from collections.abc import Callable
from typing import Any

from besgate.jsdl import xml
from besgate.jsdl.vocabulary import BESGATE, JSDL
from besgate.jsdl.xml import Element, add
from besgate.model import Creation, Staging, StagingCredential, Substitution, Surroundings, codec

Refuse = Callable[[Element], None]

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

_LIMIT, _EXPORTED = f"{{{BESGATE}}}Limit", f"{{{BESGATE}}}Exported"
# The children that appear at most once, in the schema's order, each with its field and its reader.
_SINGLE = {
    f"{{{BESGATE}}}{name}": (field, read)
    for name, field, read in (
        ("Account", "account", xml.token),
        ("Variables", "variables", lambda element: "".join(xml.text(element).split())),
        ("Umask", "umask", xml.integer),
        ("Group", "group", xml.token),
        ("Host", "host", xml.token),
        ("ScriptPath", "script_path", xml.text),
        ("AllVariables", "all_variables", xml.boolean),
        ("Login", "login", xml.boolean),
    )
}


def read_staging(element: Element, refuse: Refuse) -> Staging:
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


def write_staging(element: Element, entry: Staging) -> None:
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


def read_surroundings(element: Element) -> Surroundings:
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


def write_surroundings(element: Element, surroundings: Surroundings) -> None:
    values = codec.dump(surroundings, defaults=False)
    for tag, (field, _) in _SINGLE.items():
        if field in values:
            add(element, tag, values[field])
    for name, limit in surroundings.limits.items():
        add(element, _LIMIT, limit, name=name)
    for name in surroundings.exported:
        add(element, _EXPORTED, name)


def read_parameter(element: Element) -> str | list[str]:
    if not len(element):
        return xml.token(element)
    return [xml.text(value) for value in _own_children(element, "Value")]


def write_parameter(element: Element, values: str | tuple[str, ...]) -> None:
    if isinstance(values, str):
        element.text = values
    else:
        for value in values:
            add(element, f"{{{BESGATE}}}Value", value)


def read_substitution(element: Element) -> Substitution:
    tokens = {t.get("name", ""): xml.text(t) for t in _own_children(element, "Token")}
    with xml.blaming(element):
        return Substitution(element.get("file", ""), tokens, file_system=element.get("fileSystem"))


def write_substitution(element: Element, substitution: Substitution) -> None:
    element.set("file", substitution.file)
    if substitution.file_system:
        element.set("fileSystem", substitution.file_system)
    for token, value in substitution.tokens.items():
        add(element, f"{{{BESGATE}}}Token", value, name=token)


def _own_children(parent: Element, name: str) -> list[Element]:
    if any(child.tag != f"{{{BESGATE}}}{name}" for child in xml.children(parent)):
        raise xml.invalid(parent, f"can hold only {name} elements")
    return list(parent)
