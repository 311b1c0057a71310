"""The hooks. Only those are offered that the configuration has a use for."""

from collections.abc import Iterable

from besgate.hookspecs import Context, Site, Submitter, hookimpl, reads
from besgate.model import Job, Resources
from besgate_policy.admission import admit, limit_on
from besgate_policy.names import check_names
from besgate_policy.pools import PoolFilter
from besgate_policy.rules import PolicySettings


class AdmissionPolicy:
    def __init__(self, settings: PolicySettings) -> None:
        self._settings = settings

    @hookimpl(trylast=True)
    @reads("resources", "backend", "user")
    def besgate_admit(self, job: Job, submitter: Submitter, counted: Resources) -> Job:
        return admit(self._settings, job, submitter, counted)

    @hookimpl
    def besgate_tasks(self, context: Context) -> tuple[()]:
        check_names(self._settings, context)
        return ()

    @hookimpl
    def besgate_confines(self) -> None:
        """Nobody: users may run what they like, within their limits."""

    @hookimpl
    @reads("resources", "backend", "user")
    def besgate_limits(self, job: Job, submitter: Submitter) -> str | None:
        return limit_on(self._settings, job, submitter)


class ActivationPolicy(AdmissionPolicy):
    """A class of its own, since the activation hook alone sends every job through the gate."""

    _round: PoolFilter | None = None

    @hookimpl
    def besgate_activation_filter(self) -> PoolFilter:
        self._round = PoolFilter(self._settings, previous=self._round)
        return self._round

    @hookimpl
    def besgate_counted_licences(self) -> Iterable[str]:
        return self._settings.licences


@hookimpl
def besgate_configure(site: Site) -> AdmissionPolicy | None:
    settings = site.settings(PolicySettings)
    if settings.quotas or settings.licences:
        return ActivationPolicy(settings)
    return AdmissionPolicy(settings) if settings.ceilings else None
