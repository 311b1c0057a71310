"""GetFactoryAttributesDocument, with BasicFilter and AdvancedFilter."""

from collections.abc import Sequence

import attrs
from attrs import frozen

from besgate.fronts.soap.activities import add_reference
from besgate.fronts.soap.exchange import Exchange
from besgate.fronts.soap.names import ADVANCED_FILTER, BASIC_PROFILE, BES, BESGATE, JSDL, XSI
from besgate.hookspecs import FilterTerm
from besgate.jsdl import xml
from besgate.jsdl.xml import Element, add
from besgate.model import Node, printable
from besgate.service.jobs.queries import Query

_NAMING_PROFILE = "http://schemas.ggf.org/bes/2006/08/bes/naming/BasicWSAddressing"
_EXTENSIONS = (
    f"{BASIC_PROFILE.uri}/BasicFilter",
    ADVANCED_FILTER[0].uri,
    f"{BESGATE.uri}:IdempotentActivityID",
    "http://schemas.ggf.org/bes/2006/08/bes-extensions/SupportsLifetimes",
    "http://schemas.ogf.org/jsdl/2009/03/sweep",
)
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
    terms: Sequence[tuple[FilterTerm, str]] = ()
    namespace: str = ADVANCED_FILTER[0].uri


async def get_factory_attributes_document(exchange: Exchange) -> None:
    await add_factory_attributes(exchange, exchange.response, _wanted(exchange))


def _wanted(exchange: Exchange) -> Wanted:
    wanted = Wanted()
    for element in xml.children(exchange.request):
        if element.tag == BASIC_PROFILE.BasicFilter:
            # By local name: the profile's own example leaves these without a namespace.
            flags = {xml.local_name(flag): xml.boolean(flag) for flag in xml.children(element)}
            if len(element) != len(_LISTS) or set(flags) != set(_LISTS):
                raise xml.invalid(element, f"needs one each of {' and '.join(_LISTS)}")
            wanted = attrs.evolve(wanted, activities=flags[_LISTS[0]], resources=flags[_LISTS[1]])
        elif any(element.tag == namespace.AdvancedFilter for namespace in ADVANCED_FILTER):
            terms, namespace = read_terms(exchange, element), xml.split(element)[0]
            wanted = attrs.evolve(wanted, terms=[*wanted.terms, *terms], namespace=namespace)
        else:
            raise exchange.refuse(element)
    return wanted


def read_terms(exchange: Exchange, advanced_filter: Element) -> list[tuple[FilterTerm, str]]:
    return [
        (term := exchange.service.queries.term(xml.local_name(child)), term.text(child))
        for child in xml.children(advanced_filter)
    ]


async def add_factory_attributes(exchange: Exchange, parent: Element, wanted: Wanted) -> Element:
    queries = exchange.service.queries
    query = queries.prepare(exchange.caller, wanted.terms)
    if not wanted.activities:
        query = query.without_jobs()
    document = add(parent, BES.FactoryResourceAttributesDocument)
    await queries.off_loop(lambda: _fill(document, exchange, query, wanted))
    return document


def _fill(document: Element, exchange: Exchange, query: Query, wanted: Wanted) -> None:
    service, queries = exchange.service, exchange.service.queries
    info, additions = service.info(), service.hooks.factory_attributes()
    if basics := [e for e in additions if e.tag == BES.BasicResourceAttributesDocument]:
        add(document, BES.BasicResourceAttributesDocument).extend(c for e in basics for c in e)
    add(document, BES.IsAcceptingNewActivities, info.accepting)
    add(document, BES.CommonName, info.name)
    add(document, BES.LongDescription, f"besgate {info.version}")
    add(document, BES.TotalNumberOfActivities, service.jobs.count(exchange.caller))
    for job_id in queries.ids(query):
        add_reference(document, BES.ActivityReference, exchange.base_url, job_id)
    add(document, BES.TotalNumberOfContainedResources, len(service.nodes()))
    for node in queries.nodes(query, _SHOWN_OF_A_NODE) if wanted.resources else ():
        _add_resource(document, node)
    add(document, BES.NamingProfile, _NAMING_PROFILE)
    for extension in (*_EXTENSIONS, *(f"{_STAGING}:{scheme}" for scheme in info.staging)):
        add(document, BES.BESExtension, extension)
    if service.admission.forwards:  # and so it may take jobs that need more than it advertises
        add(document, BES.BESExtension, f"{BESGATE.uri}:Forwarding")
    document.extend(element for element in additions if element.tag == BES.BESExtension)
    driver = next(backend.driver for backend in info.backends if backend.default)
    add(document, BES.LocalResourceManagerType, f"urn:besgate:driver:{driver}")
    protocols = add(document, BESGATE.StagingProtocols)
    for scheme, kinds in info.staging.items():
        protocol = add(protocols, BESGATE.Protocol, scheme=scheme)
        for kind in kinds:
            add(protocol, BESGATE.Credential, kind)
    document.extend(element for element in additions if xml.split(element)[0] != BES.uri)
    for element in queries.elements(query, wanted.namespace):
        document.append(element)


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
