"""Which backend gets a job: the one that it names, or of those that admit it the best placed."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import attrs
from attrs import frozen

from besgate.config import Config
from besgate.hookspecs import Rewrite, Submitter
from besgate.jsdl import Reading
from besgate.model import (
    BesgateError,
    InvalidRequest,
    Job,
    NotAccepting,
    NotAuthorized,
    ServiceUnavailable,
    State,
    Trait,
    UnsupportedFeature,
    codec,
)
from besgate.model.job import SECRET_FIELDS
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.service.submit import sweeps
from besgate.service.submit.admission import Admission, AdmittedJob
from besgate.store import Inventory, Store

_RECOUNT_SECONDS = _REUSE_SECONDS = 1.0
_OTHER_ACCOUNT = "it does not run as the account of that shell"
# If no backend takes the job, the first of these that any has raised is the kind of the fault.
_REFUSALS = (NotAccepting, ServiceUnavailable, UnsupportedFeature, InvalidRequest, NotAuthorized)

Add = Callable[[str, int], None]
"""Adds jobs to a backend's standing."""


@frozen(kw_only=True)
class Standing:
    """How well placed a backend is to take another job."""

    healthy: bool
    """It answers, and not all of its nodes are offline."""
    pending: int
    load: float
    """Pending jobs and busy CPUs, for each CPU that is online."""

    @classmethod
    def of(cls, inventory: Inventory | None, jobs: Counter[State], failing: bool = False) -> Self:
        nodes = inventory.nodes if inventory else ()
        online = [node for node in nodes if node.online]
        busy = max(sum(node.cpus_used or 0 for node in online), jobs[State.RUNNING])
        return cls(
            healthy=inventory is not None and not failing and bool(online or not nodes),
            pending=jobs[State.PENDING],
            load=(jobs[State.PENDING] + busy) / (sum(node.cpus or 1 for node in online) or 1),
        )


class Standings:
    """Jobs are counted in the store once a second. Those that are accepted in between are added,
    and so are those that are still on their way to the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counted: dict[str, tuple[float, Counter[State]]] = {}
        self._unstored = Counter[str]()
        self._lock = threading.Lock()  # large requests are routed on threads

    def of(self, backend: str) -> Standing:
        with self._lock:
            due, counts = self._counted.get(backend, (0, Counter()))
            if (now := time.monotonic()) >= due:
                counts = self._store.jobs.unfinished_by_state(backend)
                counts[State.PENDING] += self._unstored[backend]
                self._counted[backend] = now + _RECOUNT_SECONDS, counts
        known = self._store.backends
        return Standing.of(known.inventory(backend), counts, known.problem(backend) is not None)

    @contextlib.contextmanager
    def adding(self) -> Iterator[Add]:
        """For a block that ends once the jobs are stored."""
        jobs = Counter[str]()

        def add(backend: str, count: int) -> None:
            with self._lock:
                jobs[backend] += count
                self._unstored[backend] += count
                if backend in self._counted:
                    self._counted[backend][1][State.PENDING] += count

        try:
            yield add
        finally:
            with self._lock:
                self._unstored.subtract(jobs)


@frozen(kw_only=True)
class Candidate:
    """A backend that would take the job."""

    backend: str
    preference: float
    standing: Standing
    is_full: bool

    @property
    def rank(self) -> tuple[bool, bool, float, float]:
        return not self.standing.healthy, self.is_full, -self.preference, self.standing.load


@frozen(kw_only=True)
class Choice:
    """A job, as its backend has admitted it."""

    request: Reading
    """As it was rewritten. It names its backend, if there was a choice."""
    rewrite: Rewrite
    is_array: bool
    """Whether a sweep is a script's own array, or a choice of its indices."""
    size: int | None
    """The number of members, if it is a sweep."""
    first: Reading
    """The job itself, or its first member, which decides where a sweep goes."""
    admitted: AdmittedJob
    login: Login
    notices: tuple[str, ...]
    candidates: Sequence[Candidate] = ()
    """The best first."""
    refusals: dict[str, BesgateError] = attrs.Factory(dict)


class BackendChooser:
    def __init__(
        self, config: Config, admission: Admission, standing: Callable[[str], Standing]
    ) -> None:
        self._admission, self._standing = admission, standing
        self._jobs_per_request = config.limits.jobs_per_request
        self._choices = config.routed_backends
        self._choosing = threading.Lock()
        self._own_values = admission.unread.intersection(Job.fields_with(Trait.OWN_VALUE))
        # Secrets are not kept, and admission compares a job's arguments with its template's.
        self._never_alike = {*admission.all_read_with, *SECRET_FIELDS, "staging", "application"}
        self._answers: dict[Hashable, Any] = {}
        self._period = 0, 0

    def route(self, request: Reading, caller: Caller, add: Add = lambda *_: None) -> Choice:
        """`add` counts the jobs for their backend, before the next choice is made."""
        for extension in self._admission.extensions:
            if extension.name in request.job.extensions:
                request = request.bound_for(extension.backend(extension.value(request.job)))
        if len(self._choices) == 1 or request.job.backend:
            only = self._admit_like(request, caller, is_choice=False)
            add(only.admitted.backend, only.size or 1)
            return only
        willing, refusals = dict[str, Choice](), dict[str, BesgateError]()
        for name in self._choices:
            try:
                choice = self._admit_like(request.bound_for(name), caller, is_choice=True)
            except _REFUSALS as refusal:
                refusals[name] = refusal
            else:  # a template that names a backend makes every try end there
                if (backend := choice.admitted.backend) == name or backend not in willing:
                    willing[backend] = choice
        if not willing:
            raise _none_can(refusals)
        with self._choosing:
            candidates = (self._candidate(choice.admitted) for choice in willing.values())
            ranked = sorted(candidates, key=lambda candidate: candidate.rank)
            add(ranked[0].backend, (best := willing[ranked[0].backend]).size or 1)
        self._admission.confirm(best.admitted, request, caller.submitter)
        return attrs.evolve(best, candidates=ranked, refusals=refusals)

    def confinement(self, submitter: Submitter, account: str) -> str | None:
        """As `Admission.confinement`."""
        if (key := (submitter, account)) not in (recent := self._recent()):
            recent[key] = self._admission.confinement(submitter, account)
        why: str | None = recent[key]
        return why

    def _recent(self) -> dict[Hashable, Any]:
        """What the plugins have answered within this second, and since they last reloaded."""
        period = int(time.monotonic() / _REUSE_SECONDS), self._admission.reloads
        if period != self._period:
            self._answers, self._period = {}, period
        return self._answers

    def _admit_like(self, request: Reading, caller: Caller, is_choice: bool) -> Choice:
        """As a recent job was, if that differed only in values of its own which no hook reads."""
        job, is_plain = request.job, not (request.refusal or request.sweep)
        fields = codec.dump(job, defaults=False) if self._own_values and is_plain else {}
        if not fields or fields.keys() & self._never_alike:
            return self._admit(request, caller, is_choice)
        own = {name: getattr(job, name) for name in self._own_values}
        shared = repr([name if name in own else (name, value) for name, value in fields.items()])
        key, recent = (shared, request.is_jsdl, caller.submitter, is_choice), self._recent()
        like: Choice | None = recent.get(key)
        if like and caller.accounts.get(like.login.user) == like.login:
            admitted = attrs.evolve(like.admitted, job=Job(**vars(like.admitted.job) | own))
            return attrs.evolve(like, request=request, first=request, admitted=admitted)
        choice = self._admit(request, caller, is_choice)
        # A value that is only equal has been set by a hook, which must set the next job's too.
        kept = vars(choice.admitted.job)
        if choice.first is request and all(kept[name] is value for name, value in own.items()):
            recent[key] = choice
        return choice

    def _admit(self, asked: Reading, caller: Caller, is_choice: bool, why: str = "") -> Choice:
        """`why` says that the job must go without its submitter's surroundings."""
        admission, shell = self._admission, asked.job.surroundings
        if shell and (why := why or self._without_surroundings(asked.job, caller)):
            asked = asked.with_job(attrs.evolve(asked.job, surroundings=None))
        request, rewrite = admission.rewrite(asked)
        first = request
        if size := sweeps.checked_size(request, self._jobs_per_request):
            first, _ = admission.rewrite(next(sweeps.members(request, admission.extensions)))
        admitted, login = admission.admit(
            first, caller.submitter, caller.login, is_choice=is_choice
        )
        if shell and not why and (late := self._obstacle(admitted, login.user == shell.account)):
            return self._admit(asked, caller, is_choice, late)  # a script reads otherwise then
        notice = f"the job has a login's environment, and not your shell's, as {why}"
        index = admission.backends[admitted.backend].index_variable
        return Choice(
            request=request,
            rewrite=rewrite,
            is_array=bool(
                asked.job.script and request.job.sweep and asked.job.sweep.keys() <= {index}
            ),
            size=size,
            first=first,
            admitted=admitted,
            login=login,
            notices=(notice, *rewrite.notices) if why else rewrite.notices,
        )

    def _without_surroundings(self, job: Job, caller: Caller) -> str:
        """Why none of this caller's jobs can have them. They are for what a shell could run."""
        assert job.surroundings
        if (account := job.surroundings.account) not in caller.accounts:
            return _OTHER_ACCOUNT
        return self.confinement(caller.submitter, account) or ""

    def _obstacle(self, admitted: AdmittedJob, is_same_account: bool) -> str | None:
        """What only admission can tell against the surroundings."""
        if admitted.forwarded:
            return "it goes to another service"
        if not self._admission.backends[admitted.backend].target.shares_files:
            return "its nodes do not share the cluster's files"
        if not is_same_account:
            return _OTHER_ACCOUNT
        if admitted.launch.sandbox:
            return "it runs in a sandbox"
        return None if admitted.job.surroundings else "the site leaves that out"

    def _candidate(self, admitted: AdmittedJob) -> Candidate:
        settings = self._admission.backends[admitted.backend].settings
        standing = self._standing(admitted.backend)
        return Candidate(
            backend=admitted.backend,
            preference=settings.preference + admitted.preference,
            standing=standing,
            is_full=settings.spill_at is not None and standing.pending >= settings.spill_at,
        )


def _none_can(refusals: dict[str, BesgateError]) -> BesgateError:
    errors = list(refusals.values())
    if len(set(map(str, errors))) == 1:
        return errors[0]
    kind = next(kind for kind in _REFUSALS if any(isinstance(error, kind) for error in errors))
    causes = " ".join(f"[{name}] {error}." for name, error in refusals.items())
    names = dict.fromkeys(name for error in errors for name in error.names)
    return kind(f"no backend can take the job. {causes}", names)
