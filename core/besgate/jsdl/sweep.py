"""JSDL's parameter sweeps (GFD.149).

The assignments of one Sweep advance together. A nested Sweep runs in full for each of the outer
one's values, and sibling Sweeps add up.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from itertools import islice

from attrs import frozen
from lxml import etree

from besgate.jsdl import xml
from besgate.jsdl.sweep_parameters import (
    DocumentNode,
    FileToken,
    Node,
    Parameter,
    Value,
    as_text,
    children_by_name,
    read_document_node,
    read_file_sweep,
)
from besgate.jsdl.xml import Element
from besgate.model import Substitution, TooLarge
from besgate.model.staging import without_secrets
from besgate.model.sweeps import Loop, size_of

_SWEEP = "{http://schemas.ogf.org/jsdl/2009/03/sweep}Sweep"
_SECRET_ELEMENTS = ("Credential", "Surroundings", "SecretEnvironment", "DefaultEnvironment")
_FUNCTIONS = ("Values", "LoopInteger", "LoopDouble")
_MAX_PARAMETERS = 200
# Each member's description is read by itself, so these bound the work.
_MAX_BYTES, _MAX_ELEMENTS, _MAX_ELEMENTS_IN_ALL = 1024 * 1024, 2000, 1_000_000

_Choice = Mapping[Parameter, Value]


@frozen
class _Level:
    parameters: Sequence[Sequence[Parameter]]
    """Of each assignment."""
    values: Sequence[Loop | tuple[Value, ...]]
    nested: Sequence["_Level"]

    @property
    def size(self) -> int:
        return size_of(self.values[0]) * (sum(level.size for level in self.nested) or 1)

    def listed(self) -> "_Level":
        """With each loop run once, rather than for each outer value."""
        nested = [level.listed() for level in self.nested]
        return _Level(self.parameters, list(map(tuple, self.values)), nested)

    def choices(self, outer: _Choice) -> Iterator[_Choice]:
        for values in zip(*self.values, strict=True):
            choice = dict(outer)
            for parameters, value in zip(self.parameters, values, strict=True):
                choice.update(dict.fromkeys(parameters, value))
            if not self.nested:
                yield choice
            for level in self.nested:
                yield from level.choices(choice)


class Sweep:
    """A document's sweeps. Reading them costs the same whatever their size."""

    @classmethod
    def read(cls, definition: Element) -> "Sweep | None":
        return None if definition.find(_SWEEP) is None else cls(definition)

    def __init__(self, definition: Element) -> None:
        self.document: bytes = etree.tostring(definition, encoding="utf-8", with_tail=False)
        # A document of its own, where a path from the root does not start at a SOAP envelope.
        self._member = copy.deepcopy(definition)
        sweeps = self._member.findall(_SWEEP)
        self._sweeps = sweeps
        for sweep in sweeps:
            self._member.remove(sweep)
        self._count_elements()
        if len(etree.tostring(self._member)) > _MAX_BYTES:
            raise TooLarge(f"the JobDescription of a sweep can have {_MAX_BYTES:,} bytes")
        self._defaults: dict[Parameter, Value] = {}
        self._originals: dict[Node, Value] = {}
        self._count = 0
        self._levels = [self._read_level(sweep, []) for sweep in sweeps]
        self._own_children = {node: list(node.element) for node in self._originals}
        self._own_attributes = {node: dict(node.element.attrib) for node in self._originals}
        self.size = sum(level.size for level in self._levels)

    @property
    def fingerprint(self) -> object:
        """What the sweeps say, however they are laid out."""
        elements = (element for sweep in self._sweeps for element in sweep.iter())
        return [(xml.local_name(e), (e.text or "").strip(), sorted(e.items())) for e in elements]

    @property
    def shows_secret(self) -> bool:
        """Whether `document` has a credential or secret variables, even if no member uses them."""
        return any(
            xml.local_name(element) in _SECRET_ELEMENTS
            or ("://" in (text := element.text or "") and without_secrets(text) != text)
            for element in etree.fromstring(self.document).iter()
        )

    def _count_elements(self) -> int:
        if (count := len(list(islice(self._member.iter(), _MAX_ELEMENTS + 1)))) > _MAX_ELEMENTS:
            raise TooLarge(f"the JobDescription of a sweep can have {_MAX_ELEMENTS:,} elements")
        return count

    def _read_level(self, sweep: Element, outer: Sequence[Parameter]) -> _Level:
        parts, taken = children_by_name(sweep, "Assignment", "Sweep"), list(outer)
        if not parts["Assignment"]:
            raise xml.invalid(sweep, "needs an Assignment")
        parameters, values = [], []
        for assignment in parts["Assignment"]:
            found = children_by_name(assignment, "DocumentNode", "FileSweep", *_FUNCTIONS)
            functions = [function for name in _FUNCTIONS for function in found.pop(name)]
            if len(functions) != 1 or not any(found.values()):
                raise xml.invalid(assignment, "needs parameters, and one function")
            own = [p for kind in found.values() for e in kind for p in self._parameters(e, taken)]
            parameters.append(own)
            values.append(_function(functions[0]))
            if (count := size_of(values[-1])) != (first := size_of(values[0])):
                raise xml.invalid(functions[0], f"has {count} values, and the first has {first}")
        return _Level(parameters, values, [self._read_level(s, taken) for s in parts["Sweep"]])

    def _parameters(self, element: Element, taken: list[Parameter]) -> Iterator[Parameter]:
        found: Iterator[tuple[Parameter, str | None]]
        if xml.local_name(element) == "FileSweep":
            found = read_file_sweep(element)
        else:
            place = read_document_node(element, self._member)
            if xml.local_name(place.node.element) == "TerminationTime":
                raise xml.invalid(element, "names the termination time, which is the whole sweep's")
            self._originals.setdefault(place.node, place.node.content())
            found = iter([(place, None)])
        for parameter, default in found:
            self._count += 1
            if self._count > _MAX_PARAMETERS:
                raise TooLarge(f"the sweep has over {_MAX_PARAMETERS} parameters")
            if any(_overlap(parameter, other) for other in taken):
                raise xml.invalid(element, "overlaps another parameter of the same members")
            if default is not None:
                self._defaults[parameter] = default
            taken.append(parameter)
            yield parameter

    def first(self) -> tuple[Element, list[Substitution]]:
        self._assign(choice := next(self._levels[0].choices(self._defaults)))
        return self._member, _substitutions(choice)

    def members(self) -> Iterator[tuple[Element, list[Substitution]]]:
        """Each one's JobDefinition, which holds only until the next is asked for. Check `size`
        first."""
        elements = 0
        for level in self._levels:
            for choice in level.listed().choices(self._defaults):
                self._assign(choice)
                if (elements := elements + self._count_elements()) > _MAX_ELEMENTS_IN_ALL:
                    raise TooLarge(
                        f"the members have over {_MAX_ELEMENTS_IN_ALL:,} elements in all"
                    )
                yield self._member, _substitutions(choice)

    def _assign(self, choice: _Choice) -> None:
        for node, original in self._originals.items():
            node.element.attrib.clear()
            node.element.attrib.update(self._own_attributes[node])
            if isinstance(original, str):
                node.fill(original)
            else:  # the very same children, as a sibling sweep may assign to them
                node.element[:], node.element.text = self._own_children[node], original.text
        places = [place for place in choice if isinstance(place, DocumentNode)]
        # From the right, since offsets count in the original text.
        for place in sorted(places, key=lambda place: place.part or (0, 0), reverse=True):
            value = choice[place]
            if place.part:
                whole = as_text(place.node.content())
                value = whole[: place.part[0]] + as_text(value) + whole[place.part[1] :]
            place.node.fill(value)


def _overlap(one: Parameter, other: Parameter) -> bool:
    if isinstance(one, DocumentNode) and isinstance(other, DocumentNode):
        return one.overlaps(other)
    return one == other


def _substitutions(choice: _Choice) -> list[Substitution]:
    files: dict[tuple[str, str | None], dict[str, str]] = {}
    for token, value in choice.items():
        if isinstance(token, FileToken):
            files.setdefault((token.file, token.file_system), {})[token.token] = as_text(value)
    return [Substitution(file, tokens, file_system=on) for (file, on), tokens in files.items()]


def _function(element: Element) -> Loop | tuple[Value, ...]:
    if (name := xml.local_name(element)) == "Values":
        if not (values := children_by_name(element, "Value")["Value"]):
            raise xml.invalid(element, "needs a Value")
        if any(len(list(value.iter())) > _MAX_ELEMENTS for value in values):
            raise TooLarge(f"a Value can have {_MAX_ELEMENTS:,} elements")
        return tuple(value if len(value) else value.text or "" for value in values)

    def number(text: str) -> Decimal:
        try:
            value = Decimal(text)
        except InvalidOperation:
            raise ValueError(f"{text!r:.40} is not a number") from None
        if name == "LoopInteger" and not text.lstrip("+-").isdecimal():
            raise ValueError(f"{text!r:.40} is not a whole number")
        return value

    if stray := {str(key).rpartition("}")[2] for key in element.attrib} - {"start", "end", "step"}:
        raise xml.invalid(element, f"has no attribute {min(stray)!r:.40}")
    has_step = name == "LoopDouble" or xml.attribute(element, "step") is not None
    start, end = (xml.required_attribute(element, bound) for bound in ("start", "end"))
    step = xml.required_attribute(element, "step") if has_step else "1"
    skipped = list(map(xml.token, children_by_name(element, "Exception")["Exception"]))
    try:
        return Loop(number(start), number(end), number(step), frozenset(map(number, skipped)))
    except (ValueError, TypeError) as error:
        raise xml.invalid(element, f"is not valid: {error}") from None
