"""JSDL's parameter sweeps (GFD.149).

The assignments of one Sweep advance together. A nested Sweep runs in full for each of the outer
one's values, and sibling Sweeps add up.

A member is the document with its values filled in. Where they only become text of the job, as
arguments do, the document is read once and each member is that job with its own text.
"""

import copy
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from functools import cache, cached_property
from itertools import islice
from operator import itemgetter
from typing import Any

from attrs import frozen
from lxml import etree

from besgate.hookspecs import (
    Element,
    Sweep,
    add_element,
    child_elements,
    element_text,
    hookimpl,
    invalid_element,
    optional_attribute,
    parse_text,
    read_job,
    reads,
    required_attribute,
)
from besgate.model import BesgateError, Job, Loop, Substitution, TooLarge, Trait

Value = str | Element
"""An element is a Value that holds elements."""

# Paths only, with one search: all of XPath would let a short request run for hours.
_NAME = r"(?:[A-Za-z_][\w.-]*:)?(?:[A-Za-z_][\w.-]*|\*)"
_TEST = rf"""(?:@?{_NAME}|\.|text\(\))\s*=\s*(?:'[^']*'|"[^"]*")"""
_STEP = rf"{_NAME}(?:\[\s*(?:[0-9]{{1,9}}|last\(\)|{_TEST})\s*\]){{0,3}}"
_PATH = re.compile(rf"(?P<element>/{{0,2}}{_STEP}(?://?{_STEP})*)(?:/text\(\)|/(?P<at>@{_NAME}))?")
_SUBSTRING = re.compile(r"(?:fn:)?substring\s*\((.*?),\s*([0-9]{1,9})\s*(?:,\s*([0-9]{1,9})\s*)?\)")
_MAX_MATCH = 1000
_SWEEP = "{http://schemas.ogf.org/jsdl/2009/03/sweep}Sweep"
_DESCRIPTION = "{http://schemas.ggf.org/jsdl/2005/11/jsdl}JobDescription"
_OURS = "{urn:besgate:jsdl:1}"
_FUNCTIONS = ("Values", "LoopInteger", "LoopDouble")
_MAX_PARAMETERS = 200
# Each member's description may have to be read by itself, so these bound the work.
_MAX_BYTES, _MAX_ELEMENTS, _MAX_ELEMENTS_IN_ALL = 1024 * 1024, 2000, 5_000_000
# JSDL gives these the text of their elements, and at most trims it or takes none for no value.
_TEXT_FIELDS = (
    *("name", "description", "annotations", "labels", "arguments", "environment"),
    *Job.fields_with(Trait.PATH),
)


@frozen(eq=False)
class XmlNode:
    """An element's content, or one of its attributes. A document has one of these for each."""

    element: Element
    attribute: str | None

    @cached_property
    def ancestors(self) -> frozenset[Element]:
        return frozenset(self.element.iterancestors())

    def content(self) -> Value:
        if self.attribute:
            return self.element.get(self.attribute, "")
        return copy.deepcopy(self.element) if len(self.element) else self.element.text or ""

    def fill(self, value: Value) -> None:
        if self.attribute:
            self.element.set(self.attribute, as_text(value))
        elif isinstance(value, str):
            self.element[:], self.element.text = [], value
        else:
            # A Value may hold the node's content, or the node itself.
            source = value[0] if [child.tag for child in value] == [self.element.tag] else value
            self.element[:], self.element.text = list(copy.deepcopy(source)), source.text
            self.element.attrib.update({} if source is value else dict(source.attrib))


@frozen(eq=False)
class DocumentNode:
    node: XmlNode
    part: tuple[int, int] | None
    """Where it starts and ends in the node's original text. None is the whole."""

    def overlaps(self, other: "DocumentNode") -> bool:
        if self.node != other.node:
            return self.holds(other) or other.holds(self)
        if self.part and other.part:
            return max(self.part[0], other.part[0]) < min(self.part[1], other.part[1])
        return True

    def holds(self, other: "DocumentNode") -> bool:
        return not self.node.attribute and self.node.element in other.node.ancestors


@frozen(cache_hash=True)
class FileToken:
    file: str
    file_system: str | None
    token: str


Parameter = DocumentNode | FileToken


def as_text(value: Value) -> str:
    return value if isinstance(value, str) else element_text(value)


_NodeOf = Callable[[Element, str | None], XmlNode]


def read_document_node(element: Element, document: Element, node_of: _NodeOf) -> DocumentNode:
    parts = children_by_name(element, "NamespaceBinding", "Match")
    if len(parts["Match"]) != 1:
        raise invalid_element(element, "needs one Match")
    bindings = {
        required_attribute(binding, "prefix"): required_attribute(binding, "ns")
        for binding in parts["NamespaceBinding"]
    }
    (match,) = parts["Match"]
    if len(text := parse_text(match)) > _MAX_MATCH:
        raise invalid_element(match, f"is longer than {_MAX_MATCH} characters")
    if not (call := _SUBSTRING.fullmatch(text.replace("\n", " "))):
        return DocumentNode(node_of(*_find(match, text, bindings, document)), None)
    node = node_of(*_find(match, call[1].strip(), bindings, document))
    if not isinstance(whole := node.content(), str):
        raise invalid_element(match, "takes a substring of an element that holds elements")
    start = int(call[2]) - 1
    end = start + int(call[3]) if call[3] else len(whole)
    if not 0 <= start < min(end, len(whole)):
        raise invalid_element(match, f"names no part of the node's {len(whole)} characters")
    return DocumentNode(node, (start, end))


def _find(
    match: Element, path: str, bindings: dict[str, str], document: Element
) -> tuple[Element, str | None]:
    """The element and the attribute. Of several nodes, the first."""
    if not (parts := _PATH.fullmatch(path)) or path.count("//") > 1:
        raise invalid_element(
            match, "must be a path of names, with positions or [NAME='text'], and // once at most"
        )
    wanted = "/".join(filter(None, (parts["element"], parts["at"])))
    try:
        found = document.xpath(f"/{wanted}" if wanted[0] != "/" else wanted, namespaces=bindings)
    except etree.XPathError as error:
        raise invalid_element(match, f"cannot be evaluated: {error}") from None
    if not found:
        raise invalid_element(match, "matches nothing in the document")
    return (found[0].getparent(), found[0].attrname) if parts["at"] else (found[0], None)


def read_file_sweep(element: Element) -> Iterator[tuple[FileToken, str | None]]:
    """Each token of each file, with its value for the members that give it none."""
    parts = children_by_name(element, "TemplateFile", "FileToken")
    if not all(parts.values()):
        raise invalid_element(element, "needs a TemplateFile and a FileToken")
    for template in parts["TemplateFile"]:
        names = children_by_name(template, "FileName", "FilesystemName")
        if len(names["FileName"]) != 1 or len(names["FilesystemName"]) > 1:
            raise invalid_element(template, "needs one FileName, and one FilesystemName at most")
        file, system = (next(map(parse_text, found), "") for found in names.values())
        for token in parts["FileToken"]:
            if not (text := optional_attribute(token, "value")):
                raise invalid_element(token, "needs a value attribute")
            yield FileToken(file, system or None, text), optional_attribute(token, "assignDefault")


def children_by_name(parent: Element, *names: str) -> dict[str, list[Element]]:
    """The children, which must all have one of these local names."""
    found: dict[str, list[Element]] = {name: [] for name in names}
    for child in child_elements(parent):
        if (name := _name(child)) not in found:
            raise invalid_element(child, f"does not belong in {_name(parent)}")
        found[name].append(child)
    return found


_Choice = Mapping[Parameter, Value]


@frozen
class _Level:
    parameters: Sequence[Sequence[Parameter]]
    """Of each assignment."""
    values: Sequence[Loop | tuple[Value, ...]]
    nested: Sequence["_Level"]

    @property
    def size(self) -> int:
        return _size(self.values[0]) * (sum(level.size for level in self.nested) or 1)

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


@hookimpl
@reads()
def besgate_sweep(definition: Element | None) -> Sweep | None:
    if definition is None or definition.find(_SWEEP) is None:
        return None
    return ParameterSweep(definition)


class ParameterSweep(Sweep):
    """A document's sweeps. Reading them costs the same whatever their size."""

    def __init__(self, definition: Element) -> None:
        # A document of its own, where a path from the root does not start at a SOAP envelope.
        self._member = copy.deepcopy(definition)
        sweeps = self._member.findall(_SWEEP)
        for sweep in sweeps:
            self._member.remove(sweep)
        self._count_elements()
        if len(etree.tostring(self._member)) > _MAX_BYTES:
            raise TooLarge(f"the JobDescription of a sweep can have {_MAX_BYTES:,} bytes")
        self._defaults: dict[Parameter, Value] = {}
        self._originals: dict[XmlNode, Value] = {}
        self._count, self._node_of = 0, cache(XmlNode)
        self._levels = [self._read_level(sweep, []) for sweep in sweeps]
        self._own_children = {node: list(node.element) for node in self._originals}
        self._own_attributes = {node: dict(node.element.attrib) for node in self._originals}
        self.size = sum(level.size for level in self._levels)
        # What the sweeps say, however they are laid out.
        said = (element for sweep in sweeps for element in sweep.iter())
        self.fingerprint = [(_name(e), (e.text or "").strip(), sorted(e.items())) for e in said]

    def _count_elements(self) -> int:
        if (count := len(list(islice(self._member.iter(), _MAX_ELEMENTS + 1)))) > _MAX_ELEMENTS:
            raise TooLarge(f"the JobDescription of a sweep can have {_MAX_ELEMENTS:,} elements")
        return count

    def _read_level(self, sweep: Element, outer: Sequence[Parameter]) -> _Level:
        parts, taken = children_by_name(sweep, "Assignment", "Sweep"), list(outer)
        if not parts["Assignment"]:
            raise invalid_element(sweep, "needs an Assignment")
        parameters, values = [], []
        for assignment in parts["Assignment"]:
            found = children_by_name(assignment, "DocumentNode", "FileSweep", *_FUNCTIONS)
            functions = [function for name in _FUNCTIONS for function in found.pop(name)]
            if len(functions) != 1 or not any(found.values()):
                raise invalid_element(assignment, "needs parameters, and one function")
            own = [p for kind in found.values() for e in kind for p in self._parameters(e, taken)]
            parameters.append(own)
            values.append(_function(functions[0]))
            if (count := _size(values[-1])) != (first := _size(values[0])):
                raise invalid_element(
                    functions[0], f"has {count} values, and the first has {first}"
                )
        return _Level(parameters, values, [self._read_level(s, taken) for s in parts["Sweep"]])

    def _parameters(self, element: Element, taken: list[Parameter]) -> Iterator[Parameter]:
        found: Iterator[tuple[Parameter, str | None]]
        if _name(element) == "FileSweep":
            found = read_file_sweep(element)
        else:
            place = read_document_node(element, self._member, self._node_of)
            if _name(place.node.element) == "TerminationTime":
                raise invalid_element(
                    element, "names the termination time, which is the whole sweep's"
                )
            self._originals.setdefault(place.node, place.node.content())
            found = iter([(place, None)])
        for parameter, default in found:
            self._count += 1
            if self._count > _MAX_PARAMETERS:
                raise TooLarge(f"the sweep has over {_MAX_PARAMETERS} parameters")
            if any(_overlap(parameter, other) for other in taken):
                raise invalid_element(element, "overlaps another parameter of the same members")
            if default is not None:
                self._defaults[parameter] = default
            taken.append(parameter)
            yield parameter

    def members(self) -> Iterator[Job | Element]:
        # No loop is listed for the first, which is read before the size has been checked.
        yield self._document(next(self._levels[0].choices(self._defaults)))[0]
        every = (each for level in self._levels for each in level.listed().choices(self._defaults))
        template, elements = self._template(), 0
        if not template:
            self._assign({})
            _check_elements(self._count_elements() * self.size)
        for choice in islice(every, 1, None):
            if template and (job := template.job(self._contents(choice), choice)):
                yield job
            else:
                document, count = self._document(choice)
                _check_elements(elements := elements + count)
                yield document

    def _document(self, choice: _Choice) -> tuple[Element, int]:
        """With the number of its elements."""
        self._assign(self._contents(choice))
        return _with_substitutions(self._member, choice), self._count_elements()

    def _contents(self, choice: _Choice) -> dict[XmlNode, Value]:
        """What is in each node that the choice assigns to."""
        contents: dict[XmlNode, Value] = {}
        parts = []
        for place, value in choice.items():
            if isinstance(place, DocumentNode):
                if place.part:
                    parts.append((place.part, place.node, as_text(value)))
                else:
                    contents[place.node] = value
        # From the right, since offsets count in the original text.
        for (start, end), node, text in sorted(parts, key=itemgetter(0), reverse=True):
            whole = as_text(contents.get(node, self._originals[node]))
            contents[node] = whole[:start] + text + whole[end:]
        return contents

    def _template(self) -> "_Template | None":
        """Found by reading the document with a random word in each node, so that JSDL has one
        reader. There is none if a word is refused, or ends up anywhere but in a field of text."""
        if not all(isinstance(text, str) for text in self._originals.values()):
            return None
        words = {secrets.token_hex(16): node for node in self._originals}
        self._assign({node: word for word, node in words.items()})
        try:
            reading = read_job(self._member)
        except BesgateError:
            return None
        if reading.refusal:  # as for a plugin's elements, whose reader may change any field
            return None
        slots = [
            (field, key, words.pop(text))
            for field in _TEXT_FIELDS
            for key, text in _texts_in(getattr(reading.job, field))
            if text in words
        ]
        return None if words else _Template(reading.job, slots, self._originals)

    def _assign(self, contents: Mapping[XmlNode, Value]) -> None:
        for node, original in self._originals.items():
            node.element.attrib.clear()
            node.element.attrib.update(self._own_attributes[node])
            if isinstance(original, str):
                node.fill(original)
            else:  # the very same children, as a sibling sweep may assign to them
                node.element[:], node.element.text = self._own_children[node], original.text
        for node, value in contents.items():
            node.fill(value)


@frozen
class _Template:
    marked: Job
    slots: Sequence[tuple[str, Any, XmlNode]]
    """Where each node's text goes: a field, and in it an index, a name, or None for the whole."""
    originals: Mapping[XmlNode, Value]

    def job(self, contents: Mapping[XmlNode, Value], choice: _Choice) -> Job | None:
        """None leaves it to the reader, which may trim a text, and gives an error its line."""
        changes: dict[str, Any] = {}
        for field, key, node in self.slots:
            text = contents.get(node, self.originals[node])
            if not (isinstance(text, str) and text and text == text.strip()):
                return None
            if key is None:
                changes[field] = text
                continue
            if field not in changes:
                old = getattr(self.marked, field)
                changes[field] = list(old) if isinstance(old, tuple) else dict(old)
            changes[field][key] = text
        try:
            if files := _tokens_by_file(choice):
                own = (Substitution(f, tokens, file_system=s) for (f, s), tokens in files.items())
                changes["substitutions"] = (*self.marked.substitutions, *own)
            return self.marked.changed(**changes)
        except BesgateError:
            return None


def _texts_in(value: Any) -> Iterable[tuple[Any, str | None]]:
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, tuple) else [(None, value)]


def _check_elements(count: int) -> None:
    if count > _MAX_ELEMENTS_IN_ALL:
        raise TooLarge(f"the members have over {_MAX_ELEMENTS_IN_ALL:,} elements in all")


def _overlap(one: Parameter, other: Parameter) -> bool:
    if isinstance(one, DocumentNode) and isinstance(other, DocumentNode):
        return one.overlaps(other)
    return one == other


def _tokens_by_file(choice: _Choice) -> dict[tuple[str, str | None], dict[str, str]]:
    files: dict[tuple[str, str | None], dict[str, str]] = {}
    for token, value in choice.items():
        if isinstance(token, FileToken):
            files.setdefault((token.file, token.file_system), {})[token.token] = as_text(value)
    return files


def _with_substitutions(member: Element, choice: _Choice) -> Element:
    if not (files := _tokens_by_file(choice)):
        return member
    member = copy.deepcopy(member)
    for description in member.iterfind(_DESCRIPTION):
        for (file, system), tokens in files.items():
            where = {"file": file, "fileSystem": system} if system else {"file": file}
            element = add_element(description, f"{_OURS}Substitution", **where)
            for name, text in tokens.items():
                add_element(element, f"{_OURS}Token", text, name=name)
    return member


def _name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def _size(values: Loop | tuple[Value, ...]) -> int:
    return values.size if isinstance(values, Loop) else len(values)


def _function(element: Element) -> Loop | tuple[Value, ...]:
    if (name := _name(element)) == "Values":
        if not (values := children_by_name(element, "Value")["Value"]):
            raise invalid_element(element, "needs a Value")
        if any(sum(1 for _ in value.iter()) > _MAX_ELEMENTS for value in values if len(value)):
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
        raise invalid_element(element, f"has no attribute {min(stray)!r:.40}")
    has_step = name == "LoopDouble" or optional_attribute(element, "step") is not None
    start, end = (required_attribute(element, bound) for bound in ("start", "end"))
    step = required_attribute(element, "step") if has_step else "1"
    skipped = list(map(parse_text, children_by_name(element, "Exception")["Exception"]))
    try:
        return Loop(number(start), number(end), number(step), frozenset(map(number, skipped)))
    except (ValueError, TypeError) as error:
        raise invalid_element(element, f"is not valid: {error}") from None
