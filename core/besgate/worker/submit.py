"""Writing a job's scripts into its directory, and handing it to the scheduler."""

import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
from attrs import frozen

from besgate.backend import Accepted, Backend, BackendError, Handle, Rejected, Submission
from besgate.backend.attempts import index_in
from besgate.jobdir import inputs, job_script, leftovers, no_shared_files, roots, shell
from besgate.jobdir.program_script import Inherited, Run, program_script
from besgate.model import InvalidRequest, Job, Launch, codec, own_files, paths
from besgate.process.channel import Failure
from besgate.process.login import Login

_KINDS: dict[str, Any] = {member.name: member.type for member in attrs.fields(Job)}
_have_links: set[int] = set()
"""The devices that are known to have symbolic links."""


class Order(NamedTuple):
    """An attempt to submit. If its tag is a member's, so are all in its batch, of one array."""

    tag: str
    account: str
    jobdir: str
    attempt: int
    job: Any
    """A `Job` as plain data. The engine passes thousands on, and so does not look into them."""
    options: Mapping[str, str]
    launch: Launch | None = None
    reruns: int = 0
    """How often the scheduler may start it again, if it is rerunnable."""
    public_id: int = 0
    """The id that its user was given: its own, or its sweep's."""
    in_sweep: bool = False
    has_own_index: bool = False
    """Whether the index in its handle is its user's."""
    throttle: int | None = None
    jsdl: str = ""
    """For a forwarder."""
    is_partial: bool = False
    """Its `job` has only the fields in which it differs from the first of its array."""

    @property
    def handle(self) -> Handle:
        directory = Path(self.jobdir)
        return Handle(tag=self.tag, native_id=None, account=self.account, directory=directory)

    def load_job(self, first: Job | None = None) -> Job:
        """`first` is what a partial one is added to."""
        try:
            if first and self.is_partial:
                return first.changed(**{n: codec.load(v, _KINDS[n]) for n, v in self.job.items()})
            return codec.load(self.job, Job)
        except (InvalidRequest, KeyError) as error:
            raise Rejected(f"the job's stored description is damaged: {error}") from None

    def load_runnable(self, first: Job | None = None) -> Job:
        if not (job := self.load_job(first)).has_program:
            raise Rejected("this run never started, and a restore has lost the job's description")
        return job


@frozen
class Receipt:
    """What became of an order. With neither an id nor a failure, it was not tried."""

    native_id: str | None = None
    failure: Failure | None = None
    offered: bool = True
    """Whether the scheduler was asked. If not, the failure is this job's own."""
    warnings: tuple[str, ...] = ()


def render(
    backend: Backend[Any], order: Order, job: Job, login: Login
) -> tuple[Submission, dict[Path, str], Inherited | None]:
    """What the backend is given for an order, and the scripts and variables that it needs."""
    jobdir, attempt = (handle := order.handle).directory, order.attempt
    script_path = job_script.script_of(handle, attempt)
    submission = _showing(_submission(order, job, handle, script_path, login), order, job)
    native_id, inherited = job_script.own_id(backend.id_variable), None
    if backend.courier:
        submission = attrs.evolve(submission, homes=(jobdir,), inputs=no_shared_files.INPUTS)
        script = no_shared_files.script(
            job, backend.courier, {1: (attempt, order.reruns)}, "1", native_id, login
        )
        own = _files_for_node(order, job)
    else:
        setting, inherited = _setting(backend, order, submission, native_id, login)
        script = job_script.for_one(job, handle, attempt, order.reruns, setting, order.in_sweep)
        own = {jobdir / "program.sh": _program(order, job, inherited)}
        own |= _secrets(_variables_directory(order), job)
    files = {**_backends_files(backend, submission), submission.script: script, **own}
    return submission, files, inherited


def submit(backend: Backend[Any], orders: tuple[Order, ...]) -> tuple[Receipt, ...]:
    if orders and index_in(orders[0].tag) is not None:
        return tuple(_submit_array(backend, orders))
    receipts, submissions = dict[str, Receipt](), list[Submission]()
    login = Login.current()
    for order in orders:
        try:
            with roots.preparing(jobdir := Path(order.jobdir)):
                _make_directories(backend, order, job := order.load_runnable())
                _check_links(jobdir)
                submission, scripts, inherited = render(backend, order, job, login)
                _write(scripts, inherited)
                for name in backend.submit_files(submission):
                    if order.tag not in name:  # or else it is known to be ours
                        leftovers.note_copies(jobdir, jobdir / name)
        except BackendError as error:
            receipts[order.tag] = unoffered(error)
        else:
            submissions.append(submission)
    answers = backend.submit(submissions) if submissions else ()
    for submission, answer in zip(submissions, answers, strict=True):
        receipts[submission.handle.tag] = receipt(answer)
    return tuple(receipts[order.tag] for order in orders)


def _submit_array(backend: Backend[Any], orders: Sequence[Order]) -> list[Receipt]:
    """A member that cannot be prepared leaves a gap, where the array's script does nothing."""
    by_index = {index_in(order.tag) or 0: order for order in orders}
    errors, jobs, whole = dict[int, BackendError](), dict[int, Job](), Receipt()
    for index, order in by_index.items():
        try:
            if not (first := jobs.get(next(iter(by_index)))) and order.is_partial:
                order = order._replace(job={**orders[0].job, **order.job})
            job = order.load_runnable(first)
            # On a network file system, making a directory for each would take longer than all else.
            if backend.courier or job.substitutions or job.file_systems or not order.in_sweep:
                with roots.preparing(Path(order.jobdir)):
                    _make_directories(backend, order, job)
                    _write(_files_for_node(order, job) if backend.courier else {})
            jobs[index] = job
        except BackendError as error:
            errors[index] = error
    if jobs:
        try:
            with roots.preparing(Path(orders[0].jobdir)):
                array = _write_array(backend, by_index, jobs)
        except BackendError as error:
            return [unoffered(error)] * len(orders)
        whole = receipt(*backend.submit([array]))

    def of_member(index: int) -> Receipt:
        if not whole.native_id:
            return whole
        is_told = index == next(iter(jobs)) or not orders[0].in_sweep  # a sweep is told once
        return Receipt(backend.member_id(whole.native_id, index), warnings=whole.warnings * is_told)

    return [unoffered(errors[n]) if n in errors else of_member(n) for n in by_index]


def _write_array(
    backend: Backend[Any], orders: Mapping[int, Order], jobs: Mapping[int, Job]
) -> Submission:
    first, job = orders[min(jobs)], jobs[min(jobs)]
    handle, login, inherited = first.handle.submitted, Login.current(), None
    roots.make_own(handle.directory)
    _check_links(handle.directory)
    array = _submission(first, job, handle, handle.directory / job_script.ARRAY_SCRIPT, login)
    if len({(each.name, each.script is None) for each in jobs.values()}) == 1:
        array = attrs.evolve(array, first_job=_showing(array, first, job).job)
    if first.has_own_index:
        indices = tuple(sorted(jobs))
        array = attrs.evolve(array, array_size=len(jobs), indices=indices, throttle=first.throttle)
        if len({_places(orders[index], each) for index, each in jobs.items()}) == 1:
            array = _showing(array, first, job)
    else:
        array = attrs.evolve(array, array_size=max(*orders, 2))
    if backend.courier:
        rows = {n: (orders[n].attempt, orders[n].reruns) for n in jobs}
        no_shared_files.make_inputs(handle.directory)  # for the gaps
        every = array.indices or range(1, (array.array_size or 0) + 1)
        places = ((orders[n].handle if n in jobs else handle).directory for n in every)
        array = attrs.evolve(array, homes=tuple(places), inputs=no_shared_files.INPUTS)
        variables = backend.array_index, backend.array_member_id, login
        text = no_shared_files.script(job, backend.courier, rows, *variables)
    else:
        setting, inherited = _setting(backend, first, array, backend.array_member_id, login)
        file, shared = handle.directory / "programs", None
        if job.script and all(each.script == job.script for each in jobs.values()):
            _write({(shared := handle.directory / "script"): job.script})
        programs = {n: _program(orders[n], each, inherited, shared) for n, each in jobs.items()}
        _write({file: "".join(programs.values()), **_secrets(_variables_directory(first), job)})
        members = {
            n: (orders[n].jobdir, orders[n].attempt, orders[n].reruns, programs[n]) for n in jobs
        }
        text = job_script.for_array(
            job, file, members, backend.array_index, setting, makes_jobdirs=first.in_sweep
        )
    _write({**_backends_files(backend, array), array.script: text}, inherited)
    return array


def _places(order: Order, job: Job) -> tuple[object, ...]:
    job = paths.with_plain_paths(order.jobdir, job)
    return paths.working_directory(order.jobdir, job), job.stdout, job.stderr, job.name


def _submission(order: Order, job: Job, handle: Handle, script: Path, login: Login) -> Submission:
    return Submission(
        handle=handle,
        job_name=job.name,
        script=script,
        environment=login.environment,
        options=order.options,
        surroundings=job.surroundings,
        group=shell.other_group(job.surroundings.group) if job.surroundings else None,
    )


def _showing(submission: Submission, order: Order, job: Job) -> Submission:
    """With what the scheduler may be told of the job, for those who ask it."""
    job = paths.with_plain_paths(order.jobdir, job).without_secret_fields()
    return attrs.evolve(
        submission,
        job=job,
        first_job=job,
        working_directory=Path(paths.working_directory(order.jobdir, job)),
        is_first_run=order.attempt == 1 or not Path(order.jobdir, "streams").exists(),
    )


def _variables_directory(order: Order) -> str:
    """Where its variables are kept: a sweep has one file for all members."""
    return (order.in_sweep and paths.group_of(order.jobdir)) or order.jobdir


def _secrets(jobdir: str, job: Job) -> dict[Path, str]:
    text = shell.secrets_file(job)
    return {Path(jobdir, shell.SECRETS): text} if text else {}


def _setting(
    backend: Backend[Any], order: Order, submission: Submission, native_id: str, login: Login
) -> tuple[job_script.Setting, Inherited | None]:
    inheritance = backend.inheritance(submission) if submission.surroundings else None
    setting = job_script.Setting(login, native_id, backend.job_lines(submission), inheritance)
    if not inheritance:
        return setting, None
    file, sh = f"{_variables_directory(order)}/{shell.FILE}", job_script.posix_shell(login)
    group = submission.group if inheritance.has_group else None
    return setting, Inherited(inheritance, file, group, sh)


def _backends_files(backend: Backend[Any], submission: Submission) -> dict[Path, str]:
    directory = submission.handle.directory
    return {directory / name: text for name, text in backend.submit_files(submission).items()}


def _program(order: Order, job: Job, inherited: Inherited | None, text: Path | None = None) -> str:
    job, secrets = paths.with_plain_paths(order.jobdir, job), None
    if job.secret_environment or job.default_environment:
        secrets = f"{_variables_directory(order)}/{shell.SECRETS}"
    ids = order.attempt, order.public_id
    run = Run(job, order.jobdir, *ids, inherited, order.has_own_index, secrets, text)
    return program_script(run, order.launch, makes_directory=index_in(order.tag) is not None)


def _files_for_node(order: Order, job: Job) -> dict[Path, str]:
    """The files for a node that gets only a copy of the directory."""
    alone = order._replace(jobdir=no_shared_files.NODE_COPY, tag="", in_sweep=False)
    texts = no_shared_files.files(job, _program(alone, job, None))
    texts |= {f"tag.{order.attempt}": order.tag}
    return {Path(order.jobdir, n): text for n, text in texts.items()} | _secrets(order.jobdir, job)


def _write(texts: Mapping[Path, str], inherited: Inherited | None = None) -> None:
    for path, text in texts.items():
        own_files.replace_file(path, text, 0o700)
    if inherited:
        text = shell.variables_file(inherited.inheritance, Login.current().environment["PATH"])
        own_files.replace_file(Path(inherited.file), text, 0o600)


def _check_links(directory: Path) -> None:
    """A claim is a symbolic link, so without those the job could only be lost."""
    if (device := directory.stat().st_dev) in _have_links:
        return
    try:
        (probe := directory / f".link.{os.urandom(4).hex()}").symlink_to(".")
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        raise Rejected(
            f"the file system of {directory} has no symbolic links, which a job's own directory "
            "needs; set jobs.directory to a place that has them"
        ) from None
    probe.unlink()
    _have_links.add(device)


def _make_directories(backend: Backend[Any], order: Order, job: Job) -> None:
    """Make the job's directories, and put its inputs in them."""
    jobdir = Path(order.jobdir)
    roots.make_own(*paths.own_directories(jobdir, job))
    shares_uploads = order.in_sweep and job.await_uploads and backend.courier
    # Once it has run, a later attempt goes on with the files that it has left.
    if (shares_uploads or job.substitutions) and not (jobdir / "streams").exists():
        if shares_uploads:
            inputs.share_uploads(jobdir, job)
        inputs.substitute(jobdir, job)
    if backend.courier:
        no_shared_files.prepare(jobdir, job)


def unoffered(error: BackendError) -> Receipt:
    return Receipt(failure=Failure.of(error), offered=False)


def receipt(answer: str | BackendError | None) -> Receipt:
    if answer == "":
        answer = BackendError("the backend gave the job an empty id")
    if isinstance(answer, Exception):
        return Receipt(failure=Failure.of(answer))
    if isinstance(answer, Accepted):
        return Receipt(str(answer), warnings=answer.warnings)
    return Receipt(answer)
