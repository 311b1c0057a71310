"""GetFactoryAttributesDocument, with BasicFilter and AdvancedFilter."""

import asyncio
from collections.abc import Sequence

import attrs
from attrs import frozen

from besgate.fronts.soap.activities import (
    add_reference,
    unsupported,
)
from besgate.fronts.soap.names import ADVANCED_FILTER, BASIC_PROFILE, BES, BESGATE, JSDL, XSI
from besgate.hookspecs import Session, SoapCall
from besgate.jsdl import xml
from besgate.jsdl.xml import Element, add
from besgate.model import Node, ServiceInfo, printable

_NAMING_PROFILE = "http://schemas.ggf.org/bes/2006/08/bes/naming/BasicWSAddressing"
_EXTENSIONS = (
    f"{BASIC_PROFILE.uri}/BasicFilter",
    ADVANCED_FILTER[0].uri,
    f"{BESGATE.uri}:IdempotentActivityID",
    "http://schemas.ggf.org/bes/2006/08/bes-extensions/SupportsLifetimes",
    "http://schemas.ogf.org/jsdl/2009/03/sweep",
)
_FORWARDING = "urn:besgate:bes:1:Forwarding"  # it may take jobs that need more than it advertises
_STAGING = "urn:besgate:staging"  # the File Staging Profile's own URIs are not known to us
_LISTS = ("ActivityReferences", "ContainedResources")
_SHOWN_OF_A_NODE = (
    "operating_system",
    "operating_system_version",
    "architecture",
    "cpus",
    "memory",
)


@frozen(kw_only=True)
class Wanted:
    activities: bool = True
    resources: bool = True
    """With no filter both are given, because JSAGA lists jobs that way."""
    filters: Sequence[Element] = ()
    namespace: str = ADVANCED_FILTER[0].uri


async def get_factory_attributes_document(call: SoapCall) -> None:
    await add_factory_attributes(call.session, call.url, call.response, _wanted(call))


def _wanted(call: SoapCall) -> Wanted:
    wanted = Wanted()
    for element in xml.children(call.request):
        if element.tag == BASIC_PROFILE.BasicFilter:
            # By local name: the profile's own example leaves these without a namespace.
            flags = {xml.local_name(flag): xml.boolean(flag) for flag in xml.children(element)}
            if len(element) != len(_LISTS) or set(flags) != set(_LISTS):
                raise xml.invalid(element, f"needs one each of {' and '.join(_LISTS)}")
            wanted = attrs.evolve(wanted, activities=flags[_LISTS[0]], resources=flags[_LISTS[1]])
        elif any(element.tag == namespace.AdvancedFilter for namespace in ADVANCED_FILTER):
            filters, namespace = [*wanted.filters, element], xml.split(element)[0]
            wanted = attrs.evolve(wanted, filters=filters, namespace=namespace)
        else:
            raise unsupported(element)
    return wanted


def read_terms(session: Session, filters: Sequence[Element]) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for child in (child for each in filters for child in xml.children(each)):
        term = session.term(xml.local_name(child))
        where.setdefault(term.name, []).append(term.text(child))
    return where


async def add_factory_attributes(
    session: Session, url: str, parent: Element, wanted: Wanted
) -> Element:
    where = read_terms(session, wanted.filters)
    reports = await session.report_elements(where, wanted.namespace, jobs=wanted.activities)
    ids = await session.job_ids(where) if wanted.activities else ()
    nodes = await session.nodes(where, shown=_SHOWN_OF_A_NODE) if wanted.resources else ()
    totals = await session.count(), len(await session.nodes())
    info, additions = await session.info(), await session.factory_attributes()
    document = add(parent, BES.FactoryResourceAttributesDocument)
    # It may list very many.
    await asyncio.to_thread(_fill, document, url, info, totals, ids, nodes, additions)
    document.extend(reports)
    return document


def _fill(
    document: Element,
    url: str,
    info: ServiceInfo,
    totals: tuple[int, int],
    ids: Sequence[int],
    nodes: Sequence[Node],
    additions: Sequence[Element],
) -> None:
    if basics := [e for e in additions if e.tag == BES.BasicResourceAttributesDocument]:
        add(document, BES.BasicResourceAttributesDocument).extend(c for e in basics for c in e)
    add(document, BES.IsAcceptingNewActivities, info.accepting)
    add(document, BES.CommonName, info.name)
    add(document, BES.LongDescription, f"besgate {info.version}")
    add(document, BES.TotalNumberOfActivities, totals[0])
    for job_id in ids:
        add_reference(document, BES.ActivityReference, url, job_id)
    add(document, BES.TotalNumberOfContainedResources, totals[1])
    for node in nodes:
        _add_resource(document, node)
    add(document, BES.NamingProfile, _NAMING_PROFILE)
    for extension in (*_EXTENSIONS, *(f"{_STAGING}:{scheme}" for scheme in info.staging)):
        add(document, BES.BESExtension, extension)
    if any(backend.forwards for backend in info.backends):
        add(document, BES.BESExtension, _FORWARDING)
    document.extend(element for element in additions if element.tag == BES.BESExtension)
    driver = next(backend.driver for backend in info.backends if backend.default)
    add(document, BES.LocalResourceManagerType, f"urn:besgate:driver:{driver}")
    protocols = add(document, BESGATE.StagingProtocols)
    for scheme, kinds in info.staging.items():
        protocol = add(protocols, BESGATE.Protocol, scheme=scheme)
        for kind in kinds:
            add(protocol, BESGATE.Credential, kind)
    document.extend(element for element in additions if xml.split(element)[0] != BES.uri)


def _add_resource(document: Element, node: Node) -> None:
    resource = add(document, BES.ContainedResource)
    resource.set(XSI.type, "bes:BasicResourceAttributesDocumentType")
    add(resource, BES.ResourceName, printable(node.name))
    if node.operating_system:
        system = add(resource, BES.OperatingSystem)
        add(add(system, JSDL.OperatingSystemType), JSDL.OperatingSystemName, node.operating_system)
        if node.operating_system_version:
            add(system, JSDL.OperatingSystemVersion, printable(node.operating_system_version))
    if node.architecture:
        add(add(resource, BES.CPUArchitecture), JSDL.CPUArchitectureName, node.architecture)
    for tag, amount in ((BES.CPUCount, node.cpus), (BES.PhysicalMemory, node.memory)):
        if amount is not None:
            add(resource, tag, amount)
