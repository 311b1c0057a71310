"""The Surroundings element. No message shows its Variables, which are secret."""

from typing import Any

from besgate.jsdl import xml
from besgate.jsdl.vocabulary import BESGATE
from besgate.jsdl.xml import Element, add
from besgate.model import InvalidRequest, Surroundings, codec

SURROUNDINGS = f"{{{BESGATE}}}Surroundings"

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
    try:
        return Surroundings(**values)
    except InvalidRequest as error:
        invalid = xml.invalid(element, f"is not valid: {error}")
        raise type(error)(str(invalid), invalid.names) from None


def write_surroundings(parent: Element, surroundings: Surroundings) -> None:
    element, values = add(parent, SURROUNDINGS), codec.dump(surroundings, defaults=False)
    for tag, (field, _) in _SINGLE.items():
        if field in values:
            add(element, tag, values[field])
    for name, limit in surroundings.limits.items():
        add(element, _LIMIT, limit, name=name)
    for name in surroundings.exported:
        add(element, _EXPORTED, name)
