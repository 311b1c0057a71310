"""Admitting one job: the site's plugins have their say, and its backend must honour the rest."""

from collections.abc import Callable, Collection, Sequence, Set
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import attrs
from attrs import frozen

from besgate import jsdl
from besgate.backend import Forwarder
from besgate.config import Config
from besgate.hookspecs import Rewrite, Submitter, Target, Translation
from besgate.hookspecs.filters import AS_WRITTEN, NODE_REQUIREMENTS, with_written, without_written
from besgate.jsdl import Reading, xml
from besgate.jsdl.xml import Element
from besgate.model import (
    InvalidRequest,
    Job,
    Launch,
    Node,
    NotAuthorized,
    Queue,
    Resources,
    ServiceUnavailable,
    UnsupportedFeature,
    clock,
    codec,
)
from besgate.model.codec import format_duration
from besgate.model.resources import MEMORY_FIELDS, with_totals
from besgate.process.login import Login, options_of
from besgate.registry import Hooks
from besgate.service.submit.files import StagingPolicy, with_home, with_mount_points
from besgate.store import Inventory

Inventories = Callable[[str], Inventory | None]
"""Takes a backend's name, and gives its nodes and queues if they are known yet."""
_MAX_PROBLEMS = 10
_Refusal = UnsupportedFeature | InvalidRequest
# A plugin that objects only to these does not confine a user, who can ask for other values.
_FREE_CHOICES = frozenset({*attrs.fields_dict(Resources), "backend", "name", "labels"})


def _open_target(config: Config, name: str, inventories: Inventories) -> Target:
    backend = config.open_backend(name)
    driver, settings = backend.underlying_driver or (config.driver(name), backend.settings)

    def nodes() -> Sequence[Node] | None:
        return inventory.nodes if (inventory := inventories(name)) else None

    def queues() -> Sequence[Queue]:
        return inventory.queues if (inventory := inventories(name)) else ()

    def advertisement() -> Element | None:
        document = (inventory := inventories(name)) and inventory.advertisement
        return _parsed(document) if document else None

    return Target(
        name=name,
        driver=driver,
        settings=settings,
        own_settings=backend.settings,
        index_variable=getattr(backend, "index_variable", None),
        shares_files=backend.shares_files,
        forwards=isinstance(backend, Forwarder),
        nodes=nodes,
        queues=queues,
        advertisement=advertisement,
    )


@lru_cache(maxsize=64)
def _parsed(document: str) -> Element:
    return xml.parse(document.encode())


def native_names(job: Job) -> set[str]:
    return {name for options in job.native.values() for name in options} - {AS_WRITTEN}


def refuse_native(names: Set[str], reason: str) -> NoReturn:
    """For options that only the site's `allow_native` could let pass."""
    listed = ", ".join(f"{name!r:.80}" for name in sorted(names)[:_MAX_PROBLEMS])
    raise UnsupportedFeature(
        f"{listed} {'are' if len(names) > 1 else 'is'} not among the native options that the site "
        f"allows, as {reason} (allow_native is not set)",
        ["native"],
    )


@frozen
class AdmittedJob:
    """An admitted job, with all that its backend needs to run it."""

    backend: str
    job: Job
    """As the site's templates and defaults have made it."""
    translation: Translation
    launch: Launch
    counted: Resources
    """The job's resources with what its native options add, for activation filters to count."""
    forwarded: bool = False
    coalesces: bool = False
    preference: float = 0
    """What the route filters add to the backend's own preference."""


class Admission:
    def __init__(self, config: Config, hooks: Hooks, inventories: Inventories) -> None:
        self._hooks, self._config = hooks, config
        self.extensions = hooks.job_extensions
        self.staging = StagingPolicy(config.staging, hooks.staging_protocols)
        self.backends = {name: _open_target(config, name, inventories) for name in config.backends}
        self._counted_licences = hooks.counted_licences()
        self._unread_in_job = hooks.unread_fields()
        self._unread_in_member = hooks.unread_fields("besgate_rewrite", "besgate_sweep")
        self.reloads = 0
        hooks.load(self._try_out)

    def reload(self) -> None:
        """Have the plugins read their files again, such as the templates."""
        self._hooks.load(self._try_out, again=True)
        self.reloads += 1

    def unread_in(self, asked: Job, admitted: Job, is_member: bool) -> frozenset[str] | None:
        """The fields in which another job could differ, and yet be admitted alike. None if the
        hooks must see each job."""
        unread, all_read_with = self._unread_in_member if is_member else self._unread_in_job
        # We compare an application's arguments with its template's, and pin to nodes at random.
        names = (*all_read_with, "application")
        is_all_read = any(getattr(job, name) for job in (asked, admitted) for name in names)
        if not unread or is_all_read or admitted.resources.requested() & NODE_REQUIREMENTS:
            return None
        # A value that is only equal has been set by a hook, which must set the next job's too.
        # Python has only one of each single character, so those cannot tell.
        kept = ((name, value) for name in unread if (value := getattr(asked, name)))
        return frozenset(
            name
            for name, value in kept
            if value is getattr(admitted, name) and not (type(value) is str and len(value) == 1)
        )

    def rewrite(self, request: Reading) -> tuple[Reading, Rewrite]:
        """The job that was meant, with its sweep. This comes before all else."""
        # A template may yet replace an unknown backend, but a script can be read only for its own.
        job, target = request.job, self.backends[self._config.default_backend]
        if job.script or job.backend in self.backends:
            target = self._backend(job)
        done = self._hooks.rewrite(job, target)
        if (sweep := self._hooks.sweep(job=done.job)) and request.sweep:
            raise InvalidRequest("a job can have one kind of sweep only", ["Sweep"])
        if sweep or done.job is not job:
            request = attrs.evolve(request, job=done.job, sweep=sweep or request.sweep)
        return request, done

    def admit(
        self,
        request: Reading | Job,
        submitter: Submitter,
        login_as: Callable[[str | None], Login],
        *,
        is_choice: bool = False,
    ) -> tuple[AdmittedJob, Login]:
        """A refusal names all that it can at once, in the request's own spelling.

        `login_as` takes the account that the job names, if any, and raises if it may not be used.
        `is_choice` says that routing has named the job's backend, and not the user.
        """
        request = Reading(job=request) if isinstance(request, Job) else request
        job = asked = request.job
        refusals: list[_Refusal] = [request.refusal] if request.refusal else []
        try:
            job = self._as_the_site_has_it(with_home(without_written(job)), submitter)
            if self._backend(job).forwards:
                job, login = _with_one_template(asked, job), login_as(None)
            else:
                login = login_as(job.user)
                job = self._on_this_cluster(job, submitter, login)
            job, translation = self.place(self._as_written(job, asked, submitter))
            if not request.is_jsdl:  # JSDL's TotalCPUCount may be spread
                job, translation = self._on_one_node(job, translation)
            self._check_native(asked, job, translation, submitter, login.user)
            is_choice = is_choice and job.backend == asked.backend
            admitted = self._placement(job, translation, submitter, is_choice)
        except (UnsupportedFeature, InvalidRequest) as error:
            refusals.append(_spelt(error, request.is_jsdl))
        try:
            if job.staging and not self._is_forwarded(job):
                self.staging.check(job)
        except (UnsupportedFeature, InvalidRequest) as error:
            refusals.append(_spelt(error, request.is_jsdl))
        if refusals:
            every_name = [name for refusal in refusals for name in refusal.names]
            raise type(refusals[0])("; ".join(map(str, refusals)), every_name)
        return admitted, login

    def confirm(self, admitted: AdmittedJob, request: Reading, submitter: Submitter) -> None:
        """Tell the route filters which of several backends the job gets."""
        try:
            self._hooks.route(admitted.job, self._backend(admitted.job), submitter, False)
        except (UnsupportedFeature, InvalidRequest) as error:
            raise _spelt(error, request.is_jsdl) from None

    def readmit(
        self, job: Job, change: Resources, submitter: Submitter, avoiding: Collection[str]
    ) -> AdmittedJob:
        """Place a job again, with other resources and off some nodes. It must name its backend."""
        try:
            # The site's own lines are in `setup` by now, and must not be judged as the user's.
            asked = job.changed(resources=job.resources.overlaid(change), setup=())
            if lost := job.resources.requested() - asked.resources.requested() - MEMORY_FIELDS:
                message = "the change contradicts that count, so give it anew as well"
                raise InvalidRequest(message, sorted(lost))
            bare = without_written(asked)
            granted = self._hooks.admit(bare, submitter, self._with_defaults).resources
            fields = change.requested()
            if fixed := [n for n in fields if getattr(granted, n) != getattr(asked.resources, n)]:
                raise UnsupportedFeature("the site sets that for this job", sorted(fixed))
            job = job.changed(resources=with_totals(granted))
            # A change of queue or project can bring it under a limit.
            job = self._as_written(without_written(job), asked, submitter)
            translation = self._translate(self._avoiding(job, avoiding) if avoiding else job)
            self._check_native(asked, job, translation, submitter, submitter.account or "")
            return self._placement(job, translation, submitter)
        except (UnsupportedFeature, InvalidRequest) as error:
            raise _spelt(error, is_jsdl=False) from None

    def place(self, job: Job) -> tuple[Job, Translation]:
        """The part of admission that follows the admission filters: the job gets its backend's
        defaults and prologue, and is translated."""
        job = self._with_full_resources(job)
        if prologue := self._backend(job).own_settings.prologue:
            job = job.changed(setup=(*prologue, *job.setup))
        return job, self._translate(job)

    def check_termination(self, moment: datetime | None) -> None:
        longest = self._config.jobs.keep_for
        if moment and not 0 < moment.timestamp() - clock.latest() <= longest:
            raise InvalidRequest(
                "the termination time must be in the future, and at most "
                f"{format_duration(longest)} away",
                ["termination_time"],
            )

    def confinement(self, submitter: Submitter, account: str) -> str | None:
        """Why they have no shell on that account, if they have none. Every such rule asks here.

        A plugin that does not say whom it confines is asked about a job that runs a shell.
        """
        if said := self._hooks.confines(submitter):
            return said
        for name, target in self.backends.items():
            probe = Job("/bin/sh", backend=name, user=account or None)
            for answer in self._hooks.probe(probe, target, submitter):
                if isinstance(answer, Job):
                    if (answer.executable, answer.user) != (probe.executable, probe.user):
                        return "the site chooses what your jobs run, or as whom"
                elif isinstance(answer, Launch):
                    if answer.sandbox or answer.container:
                        return "your jobs run in a sandbox"
                elif not (answer.names and _FREE_CHOICES.issuperset(answer.names)):
                    return str(answer)
        if account in submitter.shared_accounts:
            return f"{account} is not known to be your own shell account"
        return None

    def _as_written(self, job: Job, asked: Job, submitter: Submitter) -> Job:
        if not asked.native or self._hooks.limits(job, submitter):
            return job
        return with_written(job, asked, self._backend(job).driver)

    def _check_native(
        self, asked: Job, job: Job, translation: Translation, submitter: Submitter, account: str
    ) -> None:
        """Whoever has a shell on the account, and no limit to get round, gains nothing by a native
        option. Others have only the harmless ones, and those that the site itself adds."""
        doubtful = native_names(job) - translation.harmless
        if not doubtful or self._backend(job).own_settings.allow_native is not None:
            return
        reason = self._hooks.limits(job, submitter) or self.confinement(submitter, account)
        if not reason:
            return
        sites = self._hooks.admit(attrs.evolve(asked, native={}), submitter, self._with_defaults)
        if own := {
            name
            for driver, options in job.native.items()
            for name, value in options.items()
            if name in doubtful and sites.native.get(driver, {}).get(name) != value
        }:
            refuse_native(own, reason)

    def _try_out(self, job: Job) -> None:
        """Raise unless some backend could run a job that a plugin has loaded, as for a template."""
        refusals = []
        for name in [job.backend] if job.backend else self._config.routed_backends:
            bound = job.changed(backend=name)
            try:
                if not self._backend(bound).forwards:
                    self.staging.check(job)
                    self.place(with_mount_points(bound, self._config, "USER", Login.current()))
            except ServiceUnavailable:
                pass  # the nodes are not known yet
            except (UnsupportedFeature, InvalidRequest) as error:
                refusals.append(error)
                continue
            return
        raise _spelt(refusals[0], is_jsdl=True)

    def _backend(self, job: Job) -> Target:
        name = job.backend or self._config.default_backend
        if name not in self.backends:
            hint = codec.suggest(name, self.backends)
            raise UnsupportedFeature(f"there is no backend {name!r}; {hint}", ["backend"])
        return self.backends[name]

    def _is_forwarded(self, job: Job) -> bool:
        name = job.backend or self._config.default_backend
        return name in self.backends and self.backends[name].forwards

    def _as_the_site_has_it(self, job: Job, submitter: Submitter) -> Job:
        """With its extensions checked, and after the admission filters."""
        known = {extension.name: extension for extension in self.extensions}
        for name in job.extensions:
            if name not in known:
                hint = codec.suggest(name[:80], known)
                raise UnsupportedFeature(f"{name!r:.80} is unknown; {hint}", ["extensions"])
            job = known[name].attach(job, known[name].value(job))
        named_backend = job.backend
        job = self._hooks.admit(job, submitter, self._with_defaults)
        if not named_backend and job.backend == self._config.default_backend:
            job = job.changed(backend=None)  # it was named only for the filters
        return job

    def _with_defaults(self, job: Job) -> Job:
        """Admission filters must know where the job will go."""
        job = self._with_full_resources(job)
        return job if job.backend else job.changed(backend=self._config.default_backend)

    def _with_full_resources(self, job: Job) -> Job:
        resources = with_totals(job.resources)
        if not resources.queue and (queue := self._backend(job).own_settings.default_queue):
            resources = attrs.evolve(resources, queue=queue)
        return job if resources is job.resources else job.changed(resources=resources)

    def _on_this_cluster(self, job: Job, submitter: Submitter, login: Login) -> Job:
        """The checks and the mount points that are left to the far side for a forwarded job."""
        only_copies = job.staging and not (job.application or job.arguments)
        if not (job.has_program or only_copies):
            named = " ".join(filter(None, (job.application, job.application_version)))
            message = f"the job has no executable, and no template for {named!r} gives it one"
            raise UnsupportedFeature(message, ["application"])
        if job.group not in (None, login.group):
            message = f"the job asks for the group {job.group}, but yours have {login.group}"
            raise NotAuthorized(message)
        return with_mount_points(job, self._config, submitter.owner, login)

    def _on_one_node(self, job: Job, translation: Translation) -> tuple[Job, Translation]:
        """A plain command that counts only `cpus` could use none that are on another node."""
        wanted = job.resources
        counts = (wanted.nodes, wanted.tasks, wanted.cpus_per_node, wanted.cpus_per_task)
        if (wanted.cpus or 1) == 1 or any(counts) or job.script or job.application or job.native:
            return job, translation
        if not ("nodes" in translation.honoured or self._is_forwarded(job)):
            return job, translation
        job = _with_resources(job, nodes=1)
        return job, self._translate(job)

    def _avoiding(self, job: Job, hosts: Collection[str]) -> Job:
        candidates = job.resources.hosts or [node.name for node in self._backend(job).nodes]
        if not (others := [name for name in candidates if name not in hosts]):
            raise UnsupportedFeature("the job has no other node to run on", ["elsewhere"])
        return _with_resources(job, hosts=others)

    def _translate(self, job: Job) -> Translation:
        target = self._backend(job)
        # The scheduler never hears of the licences that a plugin hands out itself.
        if (licences := job.resources.licences).keys() & self._counted_licences:
            others = {name: n for name, n in licences.items() if name not in self._counted_licences}
            job = _with_resources(job, licences=others)
        wanted = job.resources.requested() | ({"native"} if any(job.native.values()) else set())
        if target.forwards:
            translation = Translation(options=options_of(job.resources), honoured=wanted)
        else:
            translation = self._hooks.translate(job, target)
        if unhonoured := sorted(wanted - translation.honoured):
            raise UnsupportedFeature(f"backend {target.name!r} has no such feature", unhonoured)
        is_by_default = target.own_settings.allow_native is None and not self._config.for_oneself
        if is_by_default and (unvetted := native_names(job) - translation.vetted):
            refuse_native(unvetted, f"backend {target.name!r} does not check what they do")
        return translation

    def _placement(
        self, job: Job, translation: Translation, submitter: Submitter, is_choice: bool = False
    ) -> AdmittedJob:
        target = self._backend(job)
        if not target.forwards:
            launch = self._hooks.launch(without_written(job), target, submitter, translation)
        elif (launch := self._hooks.launch(Job("/bin/sh"), target, submitter, translation)).sandbox:
            raise NotAuthorized("your jobs run in a sandbox, and so cannot go to another service")
        return AdmittedJob(
            backend=target.name,
            job=job,
            translation=translation,
            launch=launch,
            counted=self._hooks.count(job),
            forwarded=target.forwards,
            coalesces=target.own_settings.coalesce,
            preference=self._hooks.route(job, target, submitter, is_choice),
        )


def _with_resources(job: Job, **changes: Any) -> Job:
    return job.changed(resources=attrs.evolve(job.resources, **changes))


def _with_one_template(asked: Job, job: Job) -> Job:
    """A job that a template of ours has filled in goes on without its application's name. The far
    side would otherwise add its own template's arguments and lines to those of ours."""
    added = ("executable", "script", "arguments", "setup", "staging")
    if job.has_program and any(getattr(asked, name) != getattr(job, name) for name in added):
        return job.changed(application=None, application_version=None)
    return job


def _spelt(error: _Refusal, is_jsdl: bool) -> _Refusal:
    """The error, with its fields named as the request names them."""
    names = jsdl.element_names(error.names) if is_jsdl else error.names
    return type(error)(f"cannot honour {', '.join(names)}: {error}" if names else str(error), names)
