"""What the service advertises, and holds jobs to."""

from collections.abc import Iterator, Mapping

import attrs
from attrs import field, frozen
from attrs.validators import gt, optional
from lxml import etree

from besgate.hookspecs import (
    Element,
    Site,
    SoapOperation,
    StageIn,
    Target,
    add_element,
    hookimpl,
    reads,
)
from besgate.model import Bytes, Duration, Job, Seconds, UnsupportedFeature
from besgate_genesis import cache, wsrf
from besgate_genesis.jsdl import GenesisExtension, read_parameters
from besgate_genesis.matching import Matching


@frozen(kw_only=True)
class GenesisSettings(Matching):
    max_wall_time: Seconds | None = field(default=None, validator=optional(gt(0)))
    """The longest wall time, which a job that names none also gets."""
    cache_for: Duration = field(default=7 * 86400.0, validator=gt(0))
    """How long an unused file stays in the SCRATCH cache."""
    cache_size: Bytes = field(default=100 * 2**30, validator=gt(0))
    """The most that one owner keeps in that cache."""
    backends: Mapping[str, Matching] = field(factory=dict)
    """What each one requires and supports, beside what the whole service does."""


class Genesis:
    def __init__(self, site: Site) -> None:
        self._settings, self._file_systems = site.settings(GenesisSettings), site.file_systems
        self._extension = GenesisExtension(self._settings.max_wall_time)

    @hookimpl
    def besgate_job_extensions(self) -> list[GenesisExtension]:
        return [self._extension]

    @hookimpl
    def besgate_operations(self) -> list[SoapOperation]:
        return wsrf.OPERATIONS

    @hookimpl
    @reads("resources")
    def besgate_admit(self, job: Job) -> Job | None:
        limit, wanted = self._settings.max_wall_time, job.resources.wall_time
        if limit and wanted and wanted > limit:
            message = f"{wanted} s is over this service's WallclockTimeLimit of {limit} s"
            raise UnsupportedFeature(message, ["WallclockTime"])
        if limit and not wanted:
            return job.changed(resources=attrs.evolve(job.resources, wall_time=limit))
        return None

    @hookimpl
    @reads("extensions")
    def besgate_route(self, job: Job, target: Target) -> None:
        site, theirs = self._settings, self._extension.value(job)
        if not target.forwards:
            there = site + site.backends.get(target.name, Matching())
        elif (advertised := target.advertisement) is None or _has_more_behind_it(advertised):
            there = Matching(supports=theirs.requires)  # that is for it to judge
        else:
            there = read_parameters(advertised.iter(wsrf.MATCHING_PARAMETER))
        name = f"backend {target.name!r}" if site.backends or target.forwards else "this service"
        for unmet, problem in (
            (theirs.unmet_by(there), "the job requires {}, which {} does not advertise"),
            (site.unmet_by(theirs), "this service requires {}, which the job does not mention"),
            (there.unmet_by(theirs), "{1} requires {0}, which the job does not mention"),
        ):
            if unmet:
                raise UnsupportedFeature(problem.format(", ".join(unmet[:10]), name), ["property"])

    @hookimpl
    def besgate_factory_attributes(self) -> Iterator[Element]:
        """Twice, as the product does: its queue looks for some in each place."""
        yield self._advertised()
        yield from self._advertised()

    def _advertised(self) -> Element:
        basics = etree.Element(f"{{{wsrf.BES}}}BasicResourceAttributesDocument")
        for name in self._file_systems:
            add_element(basics, f"{{{wsrf.GENII_BES}}}supported-filesystem", name)
        if limit := self._settings.max_wall_time:
            add_element(basics, wsrf.WALLCLOCK_TIME_LIMIT, limit * 1000)  # in milliseconds
        site = self._settings
        offered = sum((each.as_optional() for each in site.backends.values()), Matching())
        for attributes in (site + offered).attributes():
            add_element(basics, wsrf.MATCHING_PARAMETER, **attributes)
        return basics


def _has_more_behind_it(attributes: Element) -> bool:
    extensions = attributes.iterfind("{*}BESExtension")
    return any(each.text == "urn:besgate:bes:1:Forwarding" for each in extensions)


@hookimpl
def besgate_configure(site: Site) -> Genesis:
    return Genesis(site)


@hookimpl
def besgate_stage_in(transfer: StageIn) -> bool:
    system = transfer.file_system
    if not (system and system.unique_id) or transfer.entry.creation == "append":
        return False
    settings = transfer.settings(GenesisSettings)
    cache.fetch_once(transfer)
    cache.evict(transfer, settings.cache_for, settings.cache_size)
    return True
