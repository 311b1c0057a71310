"""`besgate check`: a job's way to the scheduler, up to the last step."""

import contextlib
import json
import shlex
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import cast

import attrs
from lxml import etree

from besgate import jsdl
from besgate.backend import BackendError, Forwarder
from besgate.builtin import scripts
from besgate.cli.origin import JobOrigin
from besgate.cli.output import plain, warn
from besgate.config import Config, load_config
from besgate.hookspecs import Identity, Rewrite
from besgate.jobdir.orders import Order
from besgate.jsdl import Extensions, Reading
from besgate.model import (
    BesgateError,
    Job,
    Role,
    UnsupportedFeature,
    codec,
)
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.service.submit import sweeps
from besgate.service.submit.admission import Admission, AdmittedJob
from besgate.service.submit.routing import BackendChooser, Choice
from besgate.service.submit.rows import without_secrets
from besgate.store import Inventory
from besgate.worker.submit import render


def preview(
    description: Job | bytes,
    origin: JobOrigin,
    file: Path | None,
    driver: str | None,
    form: str | None,
) -> str:
    """The job in that form. With none, the command and scripts, with stand-ins for id and tag."""
    config = load_config(file, driver=driver, for_oneself=file is None)
    hooks = config.open_hooks()
    if isinstance(description, Job):
        request = Reading(job=description)
    else:
        request = jsdl.read_description(description, None, hooks.job_extensions, hooks.sweep)
    if (text := request.job.script) and not (file or driver):
        config = load_config(driver=scripts.driver_for(text, hooks.dialects), for_oneself=True)

    inventory = cache(partial(_inventory, config))
    admission = Admission(config, hooks, inventory)
    if not request.is_jsdl:
        job = _from_this_shell(request.job, origin, config, admission, is_document=bool(form))
        request = request.with_job(job)
    rank = partial(hooks.rank, unfinished=lambda _: {}, problem=lambda _: None)
    chooser = BackendChooser(config, admission, rank)
    try:
        choice = chooser.route(request, _caller(), contextlib.ExitStack())
        if count := choice.size:
            members = sweeps.members(choice.request, admission)
            jobs = [chooser.admit(member, _caller()).admitted.job for member in members]
            list(hooks.admit_sweep(jobs, choice.is_array, choice.request.job.max_concurrent == 1))
    except BesgateError:
        with contextlib.suppress(BesgateError):  # how the script was read may explain the refusal
            sections = _as_read(admission.rewrite(request)[1])
            print(_joined({} if form else sections), end="")
        raise
    request, sections = choice.request, _as_read(choice.rewrite, choice.notices)
    if choice.ranking:
        sections["Where it would go"] = _choice(choice)
    if form:
        return _written(request, form, hooks.job_extensions)
    if count:
        sections[f"The sweep has {count:,} members. The first is shown, as a job by itself"] = ""
    return _joined(sections | _submission(config, choice.shared.admitted))


def _as_read(rewrite: Rewrite, notices: Sequence[str] = ()) -> dict[str, str]:
    for notice in notices or rewrite.notices:
        warn(notice)
    lines = "".join(f"{plain(step)}\n" for step in rewrite.steps)
    return {"How the script was read": lines} if lines else {}


def _from_this_shell(
    job: Job, origin: JobOrigin, config: Config, admission: Admission, *, is_document: bool
) -> Job:
    """As `submit` has it on the cluster. A job that is printed as a document takes none of that."""

    def on_cluster(_: str | None, backend: str | None) -> bool:
        named = [backend] if backend else config.routed_backends
        return any(b.shares_files for name, b in admission.backends.items() if name in named)

    placed = attrs.evolve(origin, is_document=origin.is_document or is_document)
    return cast(Job, placed.applied_to(job, on_cluster))


def _inventory(config: Config, name: str) -> Inventory | None:
    backend = config.open_backend(name)
    try:
        advertised = backend.advertisement() if isinstance(backend, Forwarder) else None
        return Inventory(tuple(backend.nodes()), tuple(backend.queues()), advertised)
    except BackendError as error:
        warn(f"backend {name!r} does not say what it has: {error}")
        return None


def _choice(route: Choice) -> str:
    lines = [
        f"{name}: {'could take it' if place else 'CHOSEN'} ({grounds})"
        for place, (name, grounds) in enumerate(route.ranking.items())
    ]
    lines += [f"{name}: {refusal}" for name, refusal in route.refusals.items()]
    return "".join(f"{plain(line)}\n" for line in lines)


def _caller() -> Caller:
    own = Login.current()
    return Caller(name=own.user, role=Role.USER, identity=Identity(""), accounts={own.user: own})


def _written(request: Reading, form: str, extensions: Extensions) -> str:
    """Before the site's templates and defaults, so that it can be submitted."""
    if request.document is not None:
        raise UnsupportedFeature("a JSDL sweep has no other form; check it with no such flag")
    job = without_secrets(request.job)
    if form == "json":
        return json.dumps(codec.dump(job, defaults=False), indent=2) + "\n"
    written = jsdl.write_job(job, extensions=extensions)
    return etree.tostring(written, encoding="unicode", pretty_print=True)


def _submission(config: Config, admitted: AdmittedJob) -> dict[str, str]:
    if admitted.forwarded:
        job = _written(Reading(job=admitted.job), "json", ())
        return {f"Backend {admitted.backend} would forward": job}
    taken = admitted.job.surroundings
    shown = attrs.evolve(
        admitted.job,
        surroundings=taken and attrs.evolve(taken, variables=""),
        secret_environment=dict.fromkeys(admitted.job.secret_environment, "(secret)"),
        default_environment=dict.fromkeys(admitted.job.default_environment, "(secret)"),
    )
    own, backend = Login.current(), config.open_backend(admitted.backend)
    directory = config.job_root(own.user, own.home) / "ID"
    order = Order(
        tag="tag",
        account=own.user,
        jobdir=str(directory),
        attempt=1,
        job=codec.dump(shown),
        options=admitted.translation.options,
        launch=admitted.launch,
        reruns=config.jobs.max_reruns,
    )
    submission, files, _ = render(backend, {1: order}, {1: shown}, own)
    if command := backend.preview(submission):
        verb, how = "run", shlex.join(command)
    else:
        options = (f"{name}={value}" for name, value in submission.options.items())
        verb, how = "submit the script, with these options", shlex.join(options) or "(none)"
    return {
        f"Backend {admitted.backend} would {verb}": f"{how}\n",
        **{str(path): text.replace("\0", "\\0\n") for path, text in files.items()},
    }


def _joined(sections: dict[str, str]) -> str:
    return "\n".join(f"### {title}\n{text}" for title, text in sections.items())
