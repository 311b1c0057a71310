"""What a FactoryResourceAttributesDocument says."""

import contextlib
from collections.abc import Iterator

from attrs import frozen
from lxml import etree

from besgate.hookspecs import Element
from besgate.model import Node
from besgate_bes.soap import text


@frozen(kw_only=True)
class Offer:
    """None is for what the service does not say."""

    accepting: bool
    idempotent: bool
    holds: bool
    """It is a besgate, which can take a job held, and takes a repeat for the same job."""
    forwards: bool
    """It has services behind it, which may offer more."""
    max_wall_time: int | None
    file_systems: set[str] | None
    schemes: set[str] | None
    templates: set[tuple[str | None, str | None]] | None
    """Names and versions."""

    @classmethod
    def read(cls, document: Element) -> "Offer":
        extensions = [(each.text or "").strip() for each in document.iterfind("{*}BESExtension")]
        milliseconds = _number(document, "WallclockTimeLimit")  # Genesis II's
        systems = {(e.text or "").strip() for e in document.iter("{*}supported-filesystem")}
        protocols, templates = (
            document.find(f"{{*}}{name}") for name in ("StagingProtocols", "ApplicationsTemplates")
        )
        return cls(
            accepting=text(document, "IsAcceptingNewActivities") not in ("false", "0"),
            idempotent=any("IdempotentActivityID" in uri for uri in extensions),
            holds="urn:besgate:bes:1:IdempotentActivityID" in extensions,
            forwards="urn:besgate:bes:1:Forwarding" in extensions,
            max_wall_time=milliseconds // 1000 if milliseconds else None,
            file_systems=systems or None,
            schemes=None if protocols is None else {e.get("scheme", "") for e in protocols},
            templates=None if templates is None else set(map(_template, templates)),
        )


def _template(application: Element) -> tuple[str | None, str | None]:
    return text(application, "ApplicationName"), text(application, "ApplicationVersion")


def nodes(document: Element) -> Iterator[Node]:
    """A resource may itself be a factory, with more inside it."""
    for number, resource in enumerate(document.iter("{*}ContainedResource"), start=1):
        if resource.find("{*}ContainedResource") is None:
            yield Node(
                name=text(resource, "ResourceName") or f"resource{number}",
                cpus=_number(resource, "CPUCount"),
                memory=_number(resource, "PhysicalMemory"),
                operating_system=text(resource, "OperatingSystemName"),
                operating_system_version=text(resource, "OperatingSystemVersion"),
                architecture=text(resource, "CPUArchitectureName"),
            )


def without_lists(document: Element) -> str:
    etree.strip_elements(document, "{*}ActivityReference", "{*}ContainedResource")
    return etree.tostring(document, encoding="unicode", with_tail=False)


def _number(parent: Element, name: str) -> int | None:
    with contextlib.suppress(ValueError, OverflowError):
        if 0 < (number := int(float(text(parent, name) or ""))) < 2**63:
            return number
    return None
