"""A job's fields as they are gathered from a document, by the core and by plugins' extensions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Generic, TypeVar

import attrs

from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import InvalidRequest, Job, Limits, Resources, UnsupportedFeature, codec

T = TypeVar("T")
_MAX_NAMED = 20


class JobExtension(ABC, Generic[T]):
    """More children for JSDL's Resources, or another kind of program, and their JSON twin under
    `Job.extensions`."""

    name: str
    """Its key in `Job.extensions`."""
    value_class: type[T]
    """An attrs class. A job's JSON is checked against it."""
    tags: Collection[str]
    """The elements that it reads, each as `{namespace}name`."""
    program: str | None = None
    """An element that stands in place of POSIXApplication, and has that one's children too. The
    `tags` are then its other children, and `read` is given the element itself first."""

    @abstractmethod
    def read(self, elements: Sequence[Element], job: Job) -> Job:
        """The job with what these elements say, in its own fields or through `attach`."""

    @abstractmethod
    def write(self, value: T) -> Iterable[Element]:
        """Elements that `read` would make this value of."""

    def backend(self, value: T) -> str | None:
        """The one backend that this value makes sense on, if so. A job that names no backend then
        goes there, as if it had named it."""
        return None

    def value(self, job: Job) -> T:
        """The job's value. It has the class's defaults if the job has none."""
        data: Any = job.extensions.get(self.name, {})
        return codec.load(data, self.value_class, path=f"extensions.{self.name}")

    def attach(self, job: Job, value: T) -> Job:
        """The job with this value."""
        extensions = {**job.extensions, self.name: codec.dump(value, defaults=False)}
        return attrs.evolve(job, extensions={k: data for k, data in extensions.items() if data})


Extensions = Sequence[JobExtension[Any]]


class Draft:
    """A field is named as in `Term.field`. Its element is kept so that errors can give a line."""

    def __init__(self, extensions: Extensions = ()) -> None:
        self.extensions = extensions
        self.extension_elements: list[Element] = []
        self.values: dict[str, Any] = {}
        self.sources: dict[str, Element] = {}
        self.unsupported: dict[str, str] = {}
        self.program: Element | None = None
        """POSIXApplication, or the element that stands in its place."""

    def refuse(self, name: str, description: str) -> None:
        if len(self.unsupported) < _MAX_NAMED:
            self.unsupported.setdefault(name, description)

    def refuse_element(self, element: Element) -> None:
        name, line = xml.local_name(element), element.sourceline
        self.refuse(name, f"{xml.describe(element)} on line {line}")

    def set(self, field: str, value: Any, source: Element) -> None:
        if value in (None, ""):  # real documents use an empty element to mean nothing
            return
        if (earlier := self.values.get(field, value)) != value:
            value = self._reconcile(field, earlier, value, source)
        self.values[field], self.sources[field] = value, source

    def _reconcile(self, field: str, earlier: Any, later: Any, source: Element) -> Any:
        if field.startswith("limits.") or field == "resources.wall_time":
            return min(earlier, later)
        if field == "resources.memory_per_node":
            # The scheduler has one figure for what is needed and for what may be used.
            if (later < earlier) == (xml.local_name(source) == "MemoryLimit"):
                self.refuse("MemoryLimit", "a MemoryLimit below IndividualPhysicalMemory")
            return max(earlier, later)
        other = self.sources[field]
        raise xml.invalid(source, f"contradicts {xml.local_name(other)} on line {other.sourceline}")

    def append(self, field: str, value: object, source: Element) -> None:
        self.values.setdefault(field, []).append(value)
        self.sources.setdefault(field, source)

    def put(self, field: str, value: object, source: Element) -> None:
        """Add to a mapping, by the element's `name`."""
        entries = self.values.setdefault(field, {})
        if field == "native":
            entries = entries.setdefault(xml.required_attribute(source, "driver"), {})
        name = xml.required_attribute(source, "name")
        if entries.setdefault(name, value) != value:
            raise xml.invalid(source, f"gives {name!r:.60} a second value")
        self.sources.setdefault(field, source)

    def refusal(self) -> UnsupportedFeature | None:
        message = f"not supported: {'; '.join(self.unsupported.values())}"
        return UnsupportedFeature(message, self.unsupported) if self.unsupported else None

    def job(self) -> Job:
        """The job, with what its extensions read from their elements."""
        job = self._own_fields()
        for extension in self.extensions:
            tags = (*extension.tags, extension.program)
            if own := [element for element in self.extension_elements if element.tag in tags]:
                job = extension.read(own, job)
        return job

    def _own_fields(self) -> Job:
        groups: dict[str, dict[str, Any]] = {"": {}, "resources": {}, "limits": {}}
        for path, value in self.values.items():
            group, _, field = path.rpartition(".")
            groups[group][field] = value
        try:
            resources, limits = Resources(**groups["resources"]), Limits(**groups["limits"])
            return Job(**groups[""], resources=resources, limits=limits)
        except InvalidRequest as error:
            for path, source in self.sources.items():
                if path.rpartition(".")[2] in error.names:
                    raise xml.invalid(source, f"is not valid: {error}") from None
            raise
