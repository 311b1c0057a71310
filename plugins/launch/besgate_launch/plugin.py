"""The settings, and the hooks that apply them."""

from collections.abc import Callable, Iterator
from typing import Any

from attrs import frozen

from besgate.hookspecs import (
    Element,
    JobExtension,
    RestOperation,
    Site,
    Submitter,
    Target,
    Translation,
    hookimpl,
    reads,
)
from besgate.model import ConfigError, Job, Launch, UnsupportedFeature
from besgate_launch import launchers
from besgate_launch.attach import rest
from besgate_launch.containers import ContainerExtension, Runtime
from besgate_launch.interactive import InteractiveExtension
from besgate_launch.launchers import ParallelLauncher
from besgate_launch.sandboxes import JUDGED, Sandbox
from besgate_launch.spmd import SpmdExtension, with_counts

_SPMD, _CONTAINER, _INTERACTIVE = SpmdExtension(), ContainerExtension(), InteractiveExtension()


@frozen(kw_only=True)
class LaunchSettings:
    launchers: tuple[ParallelLauncher, ...] = ()
    containers: Runtime = Runtime()
    sandboxes: tuple[Sandbox, ...] = ()


class Launching:
    def __init__(self, settings: LaunchSettings) -> None:
        self._settings = settings

    @hookimpl
    def besgate_load(self, check: Callable[[Job], None]) -> None:
        for backend in {name for each in self._settings.launchers for name in each.backends}:
            try:
                check(Job("true", backend=backend))
            except UnsupportedFeature as error:
                raise ConfigError(f"plugins.launch.launchers: {error}") from None

    @hookimpl
    def besgate_job_extensions(self) -> list[JobExtension[Any]]:
        return [_SPMD, _CONTAINER, _INTERACTIVE]

    @hookimpl
    def besgate_operations(self) -> list[RestOperation]:
        return rest.operations()

    @hookimpl
    def besgate_factory_attributes(self) -> Iterator[Element]:
        return launchers.advertise(self._settings.launchers)

    @hookimpl
    @reads(all_with=("extensions",))
    def besgate_admit(self, job: Job, submitter: Submitter) -> Job:
        if self._sandbox(submitter):
            # The login profile would run outside, and hand the account's variables in.
            return job.changed(clean_environment=True)
        return with_counts(job, _SPMD.value(job)) if _SPMD.name in job.extensions else job

    @hookimpl
    def besgate_confines(self, submitter: Submitter) -> str | None:
        return "your jobs run in a sandbox" if self._sandbox(submitter) else None

    @hookimpl
    @reads("extensions")
    def besgate_route(self, job: Job, target: Target) -> None:
        """Here, since `besgate_launch` never sees a job that is forwarded."""
        _INTERACTIVE.check_backend(job, target)

    @hookimpl
    @reads(all_with=("extensions",))
    def besgate_launch(
        self, job: Job, target: Target, submitter: Submitter, translation: Translation
    ) -> Launch:
        """Here the job is final, whatever later plugins or a `modify` have made of it."""
        feeder = _INTERACTIVE.feeder_for(job)
        if sandbox := self._sandbox(submitter):
            return Launch(sandbox=sandbox.command_for(job, translation.harmless), feeder=feeder)
        launcher = self._launcher(job, target)
        return Launch(launcher=launcher, container=self._container(job), feeder=feeder)

    def _sandbox(self, submitter: Submitter) -> Sandbox | None:
        return next((each for each in self._settings.sandboxes if each.applies_to(submitter)), None)

    def _launcher(self, job: Job, target: Target) -> tuple[str, ...]:
        if _SPMD.name not in job.extensions:
            return ()
        spmd = _SPMD.value(job)
        launcher = launchers.choose(self._settings.launchers, spmd.variation, target.name)
        return launcher.command_for(job, spmd)

    def _container(self, job: Job) -> tuple[str, ...]:
        if _CONTAINER.name not in job.extensions:
            return ()
        return self._settings.containers.command_for(job, _CONTAINER.value(job))


class Sandboxing(Launching):
    """A class of its own, so that at other sites jobs with different paths share an admission."""

    @hookimpl
    @reads(*JUDGED, "staging", all_with=("extensions",))
    def besgate_launch(
        self, job: Job, target: Target, submitter: Submitter, translation: Translation
    ) -> Launch:
        return super().besgate_launch(job, target, submitter, translation)


@hookimpl
def besgate_configure(site: Site) -> Launching:
    settings = site.settings(LaunchSettings)
    return Sandboxing(settings) if settings.sandboxes else Launching(settings)
