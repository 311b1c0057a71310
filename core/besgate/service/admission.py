"""Whether a job can be honoured, and where. It needs no store, so `besgate check` uses it too."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

import attrs
from attrs import frozen

from besgate import jsdl
from besgate.backend import Settings
from besgate.config import Config
from besgate.hookspecs import Target, Translation
from besgate.jsdl import Reading
from besgate.model import (
    InvalidRequest,
    Job,
    Node,
    NotAuthorized,
    ServiceUnavailable,
    UnsupportedFeature,
    codec,
)
from besgate.registry import Hooks
from besgate.service.file_systems import with_mount_points
from besgate.service.staging import StagingPolicy
from besgate.worker.login import Login

_Refusal = UnsupportedFeature | InvalidRequest


@frozen
class Placement:
    backend: str
    job: Job
    """As the site's templates and defaults have made it."""
    translation: Translation
    login: Login


class Admission:
    def __init__(
        self, config: Config, hooks: Hooks, nodes: Callable[[str], Sequence[Node] | None]
    ) -> None:
        self._hooks, self._config = hooks, config
        self.staging = StagingPolicy(config.staging, hooks.staging_protocols)
        self._backends: dict[str, tuple[Target, Settings]] = {}
        for name in config.backends:
            backend = config.open_backend(name)
            driver, settings = backend.dialect or (config.driver(name), backend.settings)
            target = Target(name=name, driver=driver, settings=settings, nodes=partial(nodes, name))
            self._backends[name] = target, backend.settings
        hooks.load(self._try_out)

    def reload(self) -> None:
        self._hooks.load(self._try_out, again=True)

    def _try_out(self, job: Job) -> None:
        try:
            self.staging.check(job)
            self.place(with_mount_points(job, self._config, "USER", Login.current()))
        except ServiceUnavailable:
            pass  # the nodes are not known yet
        except (UnsupportedFeature, InvalidRequest) as error:
            raise _spelt(error, jsdl.element_names) from None

    def admit(
        self, request: Job | Reading, owner: str, login_as: Callable[[str | None], Login]
    ) -> Placement:
        """A refusal names all that it can at once, in the request's own spelling.

        `login_as` takes the account that the job names, if any, and raises if it may not be used.
        """
        job = request if isinstance(request, Job) else request.job
        spell = list if isinstance(request, Job) else jsdl.element_names
        refusals: list[_Refusal] = []
        if isinstance(request, Reading) and request.refusal:
            refusals.append(request.refusal)
        try:
            job = self._completed(job)
            login = login_as(job.user)
            if job.group not in (None, login.group):
                message = f"the job asks for the group {job.group}, but yours have {login.group}"
                raise NotAuthorized(message)
            job, translation = self.place(with_mount_points(job, self._config, owner, login))
        except (UnsupportedFeature, InvalidRequest) as error:
            refusals.append(_spelt(error, spell))
        try:
            self.staging.check(job)
        except (UnsupportedFeature, InvalidRequest) as error:
            refusals.append(_spelt(error, spell))
        if refusals:
            every_name = [name for refusal in refusals for name in refusal.names]
            raise type(refusals[0])("; ".join(map(str, refusals)), every_name)
        return Placement(job.backend or self._config.default_backend, job, translation, login)

    def _completed(self, job: Job) -> Job:
        known = {extension.name: extension for extension in self._hooks.job_extensions}
        for name in job.extensions:
            if name not in known:
                hint = codec.suggest(name[:80], known)
                raise UnsupportedFeature(f"{name!r:.80} is unknown; {hint}", ["extensions"])
            job = known[name].attach(job, known[name].value(job))
        job = self._hooks.admit(job)
        only_copies = job.staging and not (job.application or job.arguments)
        if not (job.executable or only_copies):
            named = " ".join(filter(None, (job.application, job.application_version)))
            message = f"the job has no executable, and no template for {named!r} gives it one"
            raise UnsupportedFeature(message, ["application"])
        return job

    def place(self, job: Job) -> tuple[Job, Translation]:
        name = job.backend or self._config.default_backend
        if name not in self._backends:
            hint = codec.suggest(name, self._backends)
            raise UnsupportedFeature(f"there is no backend {name!r}; {hint}", ["backend"])
        target, settings = self._backends[name]
        if problems := list(_native_problems(job, target, settings.native_options)):
            raise UnsupportedFeature("; ".join(problems[:10]), ["native"])
        job = _with_site_defaults(job, settings)
        translation = self._hooks.translate(job, target)
        wanted = job.resources.requested() | ({"native"} if any(job.native.values()) else set())
        if unhonoured := sorted(wanted - translation.honoured):
            raise UnsupportedFeature(f"backend {name!r} has no such feature", unhonoured)
        options = {**translation.options, **settings.options}
        return job, attrs.evolve(translation, options=options)


def _spelt(error: _Refusal, spell: Callable[[Sequence[str]], list[str]]) -> _Refusal:
    names = spell(error.names)
    return type(error)(f"cannot honour {', '.join(names)}: {error}" if names else str(error), names)


def _with_site_defaults(job: Job, settings: Settings) -> Job:
    if not (settings.default_queue or settings.prologue):
        return job
    resources = attrs.evolve(job.resources, queue=job.resources.queue or settings.default_queue)
    return attrs.evolve(job, resources=resources, setup=(*settings.prologue, *job.setup))


def _native_problems(job: Job, target: Target, allowed: Sequence[str]) -> Iterator[str]:
    for driver, options in job.native.items():
        for option in options:
            if driver != target.driver:
                yield f"{option!r} is for {driver}, but backend {target.name!r} is {target.driver}"
            elif not any(fnmatchcase(option, pattern) for pattern in allowed):
                yield (
                    f"{option!r} is not among the native_options that the site allows "
                    f"({', '.join(allowed) or 'none'})"
                )
