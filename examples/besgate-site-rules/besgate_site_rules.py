"""A site's own rules: who may charge which project, and a licence that counts people, not jobs."""

from collections.abc import Mapping

from attrs import define, field, frozen

from besgate.hookspecs import ActivationFilter, Applicant, Site, Submitter, hookimpl, reads
from besgate.model import Job, UnsupportedFeature

LICENCE = "studio"


@define
class Seats(ActivationFilter):
    """A new one is made for each round, so it has nothing to forget when a job ends."""

    seats: int
    seated: set[str] = field(factory=set)

    def count(self, job: Applicant) -> None:
        if LICENCE in job.resources.licences:
            self.seated.add(job.owner)

    def obstacle(self, job: Applicant) -> str | None:
        if LICENCE in job.resources.licences and len(self.seated | {job.owner}) > self.seats:
            return f"it waits for a seat of {LICENCE}"
        return None


@frozen
class SiteRules:
    members: Mapping[str, tuple[str, ...]] = field(factory=dict)
    seats: int = 0

    @hookimpl
    @reads("resources")
    def besgate_admit(self, job: Job, submitter: Submitter) -> None:
        project = job.resources.project
        if project and submitter.owner not in self.members.get(project, ()):
            raise UnsupportedFeature(f"{submitter.owner} is not in project {project}", ["project"])

    @hookimpl
    def besgate_activation_filter(self) -> Seats:
        return Seats(self.seats)

    @hookimpl
    def besgate_counted_licences(self) -> list[str]:
        return [LICENCE] if self.seats else []


@hookimpl
def besgate_configure(site: Site) -> SiteRules | None:
    rules = site.settings(SiteRules)
    return rules if rules.members or rules.seats else None
