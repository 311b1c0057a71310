"""GetFactoryAttributesDocument, with BasicFilter and AdvancedFilter."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from attrs import Factory, define

from besgate.fronts.soap.activities import reference, unsupported
from besgate.fronts.soap.markup import around, leaf, quoted, written
from besgate.fronts.soap.names import ADVANCED_FILTER, BASIC_PROFILE, BES, BESGATE
from besgate.hookspecs import Session
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import Node, ServiceInfo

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


@define(kw_only=True)
class Wanted:
    activities: bool = True
    resources: bool = True
    """With no filter both are given, because JSAGA lists jobs that way."""
    where: Mapping[str, Sequence[str]] = Factory(dict)
    namespace: str = ADVANCED_FILTER[0].uri


def read_wanted(session: Session, request: Element) -> Wanted:
    wanted, filters = Wanted(), []
    for element in xml.children(request):
        if element.tag == BASIC_PROFILE.BasicFilter:
            # By local name: the profile's own example leaves these without a namespace.
            flags = {xml.local_name(flag): xml.boolean(flag) for flag in xml.children(element)}
            if len(element) != len(_LISTS) or set(flags) != set(_LISTS):
                raise xml.invalid(element, f"needs one each of {' and '.join(_LISTS)}")
            wanted.activities, wanted.resources = (flags[name] for name in _LISTS)
        elif any(element.tag == namespace.AdvancedFilter for namespace in ADVANCED_FILTER):
            filters.append(element)
            wanted.namespace = xml.split(element)[0]
        else:
            raise unsupported(element)
    wanted.where = read_terms(session, filters)
    return wanted


def read_terms(session: Session, filters: Sequence[Element]) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for child in (child for each in filters for child in xml.children(each)):
        term = session.term(xml.local_name(child))
        where.setdefault(term.name, []).append(term.text(child))
    return where


async def factory_attributes(session: Session, url: str, wanted: Wanted) -> Iterator[str]:
    where = wanted.where
    reports = deque(await session.report_elements(where, wanted.namespace, jobs=wanted.activities))
    ids = await session.job_ids(where) if wanted.activities else ()
    nodes = await session.nodes(where, shown=_SHOWN_OF_A_NODE) if wanted.resources else ()
    totals = await session.count(), len(await session.nodes())
    info, additions = await session.info(), await session.factory_attributes()

    def parts() -> Iterator[str]:
        if basics := [e for e in additions if e.tag == BES.BasicResourceAttributesDocument]:
            foreign = (written(child) for each in basics for child in each)
            yield from around("bes:BasicResourceAttributesDocument", foreign)
        yield leaf("bes:IsAcceptingNewActivities", info.accepting)
        yield leaf("bes:CommonName", info.name)
        yield leaf("bes:LongDescription", f"besgate {info.version}")
        yield leaf("bes:TotalNumberOfActivities", totals[0])
        yield from (reference("bes:ActivityReference", url, job_id) for job_id in ids)
        yield leaf("bes:TotalNumberOfContainedResources", totals[1])
        yield from map(_resource, nodes)
        yield from _abilities(info, additions)
        while reports:  # each is freed by itself, as thousands at once would hold the GIL
            yield written(reports.popleft())

    return around("bes:FactoryResourceAttributesDocument", parts())


def _abilities(info: ServiceInfo, additions: Sequence[Element]) -> Iterator[str]:
    yield leaf("bes:NamingProfile", _NAMING_PROFILE)
    for extension in (*_EXTENSIONS, *(f"{_STAGING}:{scheme}" for scheme in info.staging)):
        yield leaf("bes:BESExtension", extension)
    if any(backend.forwards for backend in info.backends):
        yield leaf("bes:BESExtension", _FORWARDING)
    yield from (written(element) for element in additions if element.tag == BES.BESExtension)
    driver = next(backend.driver for backend in info.backends if backend.default)
    yield leaf("bes:LocalResourceManagerType", f"urn:besgate:driver:{driver}")
    yield "<besgate:StagingProtocols>"
    for scheme, kinds in info.staging.items():
        credentials = (leaf("besgate:Credential", kind) for kind in kinds)
        yield from around("besgate:Protocol", credentials, f" scheme={quoted(scheme)}")
    yield "</besgate:StagingProtocols>"
    yield from (written(element) for element in additions if xml.split(element)[0] != BES.uri)


def _resource(node: Node) -> str:
    parts = leaf("bes:ResourceName", node.name)
    if node.operating_system:
        name = leaf("jsdl:OperatingSystemName", node.operating_system)
        version = leaf("jsdl:OperatingSystemVersion", node.operating_system_version or None)
        kind = f"<jsdl:OperatingSystemType>{name}</jsdl:OperatingSystemType>"
        parts += f"<bes:OperatingSystem>{kind}{version}</bes:OperatingSystem>"
    if node.architecture:
        name = leaf("jsdl:CPUArchitectureName", node.architecture)
        parts += f"<bes:CPUArchitecture>{name}</bes:CPUArchitecture>"
    parts += leaf("bes:CPUCount", node.cpus) + leaf("bes:PhysicalMemory", node.memory)
    kind = 'xsi:type="bes:BasicResourceAttributesDocumentType"'
    return f"<bes:ContainedResource {kind}>{parts}</bes:ContainedResource>"
