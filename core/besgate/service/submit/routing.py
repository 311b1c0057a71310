"""Which backend gets a job: the one that it names, or of those that admit it the best placed."""

import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import Any, cast

from msgspec import Struct, structs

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
    UnsupportedFeature,
)
from besgate.service.access.callers import Caller
from besgate.service.submit import sweeps
from besgate.service.submit.admission import Admission, AdmittedJob
from besgate.service.submit.files import places_of
from besgate.service.submit.rows import OwnValues, SharedAdmission, secret_fields

_REUSE_SECONDS = 1.0
_OTHER_ACCOUNT = "it does not run as the account of that shell"
# If no backend takes the job, the first of these that any has raised is the kind of the fault.
_REFUSALS = (NotAccepting, ServiceUnavailable, UnsupportedFeature, InvalidRequest, NotAuthorized)

Ranking = Mapping[str, str]


class Choice(Struct, kw_only=True):
    """A job, as its backend has admitted it."""

    request: Reading
    """As it was rewritten. It names its backend, if there was a choice."""
    rewrite: Rewrite
    is_array: bool
    """Whether a sweep is a script's own array, or a choice of its indices."""
    size: int | None
    """The number of members, if it is a sweep."""
    shared: SharedAdmission
    """Of the job or a recent one like it; or of its first member, which decides the route."""
    own: OwnValues = {}
    notices: tuple[str, ...]
    ranking: Ranking = {}
    """Each backend that would take it, the best first, with the grounds for its place."""
    refusals: dict[str, BesgateError] = {}


class BackendChooser:
    def __init__(self, config: Config, admission: Admission, rank: Callable[..., Ranking]) -> None:
        """`rank` is `Hooks.rank`, with the arguments that tell of the store."""
        self._admission, self._rank = admission, rank
        self._jobs_per_request = config.limits.jobs_per_request
        self._choices = config.routed_backends
        self._answers: dict[Hashable, Any] = {}
        self._period = 0, 0

    def route(self, request: Reading, caller: Caller, until_stored: ExitStack) -> Choice:
        for extension in self._admission.extensions:
            if extension.name in request.job.extensions:
                request = request.bound_for(extension.backend(extension.value(request.job)))
        if len(self._choices) == 1 or request.job.backend:
            only = self._admit_like(request, caller, is_choice=False)
            if len(self._choices) > 1:
                self._ranking({only.shared.admitted.backend: only}, False, until_stored)
            return only
        willing, refusals = dict[str, Choice](), dict[str, BesgateError]()
        for name in self._choices:
            try:
                choice = self._admit_like(request.bound_for(name), caller, is_choice=True)
            except _REFUSALS as refusal:
                refusals[name] = refusal
            else:  # a template that names a backend makes every try end there
                if (backend := choice.shared.admitted.backend) == name or backend not in willing:
                    willing[backend] = choice
        if not willing:
            raise _none_can(refusals)
        ranking = self._ranking(willing, True, until_stored)
        best = willing[next(iter(ranking))]
        self._admission.confirm(best.shared.admitted, request, caller.submitter)
        return structs.replace(best, ranking=ranking, refusals=refusals)

    def _ranking(self, willing: dict[str, Choice], is_choice: bool, stack: ExitStack) -> Ranking:
        candidates = [
            (self._admission.backends[name], each.shared.admitted.preference, each.size or 1)
            for name, each in willing.items()
        ]
        return self._rank(willing, candidates=candidates, is_choice=is_choice, until_stored=stack)

    def _confinement(self, submitter: Submitter, account: str) -> str | None:
        if (key := (submitter, account)) not in (recent := self._recent()):
            recent[key] = self._admission.confinement(submitter, account)
        return cast("str | None", recent[key])

    def _recent(self) -> dict[Hashable, Any]:
        """What the plugins have answered within this second, and since they last reloaded."""
        period = int(time.monotonic() / _REUSE_SECONDS), self._admission.reloads
        if period != self._period:
            self._answers, self._period = {}, period
        return self._answers

    def admit(
        self, request: Reading, caller: Caller, *, is_choice: bool = False, is_member: bool = True
    ) -> SharedAdmission:
        admitted, login = self._admission.admit(
            request, caller.submitter, caller.login, is_choice=is_choice
        )
        why = self._confinement(caller.submitter, login.user)
        # What a job reaches with no shell can depend on any of its values.
        if why and (any(places_of(request.job)) or any(places_of(admitted.job))):
            return SharedAdmission(request, admitted, login, why, None)
        unread = self._admission.unread_in(request.job, admitted.job, is_member)
        return SharedAdmission(request, admitted, login, why, unread)

    def _admit_like(self, request: Reading, caller: Caller, is_choice: bool) -> Choice:
        """As their last job was, if that differed only in values which no hook reads."""
        job, recent = request.job, self._recent()
        key = caller.submitter, caller.template_token, job.backend, is_choice
        last: Choice | None = None if request.sweep else recent.get(key)
        is_current = last and caller.accounts.get(last.shared.login.user) == last.shared.login
        if last and is_current and (own := last.shared.own_values(request)) is not None:
            return structs.replace(last, request=request, own=own)
        choice = self._admit(request, caller, is_choice)
        # Secrets are not kept.
        if choice.shared.request is request and not (job.staging or secret_fields(job)):
            recent[key] = choice
        return choice

    def _admit(self, asked: Reading, caller: Caller, is_choice: bool, why: str = "") -> Choice:
        """`why` says that the job must go without its submitter's surroundings."""
        admission, shell = self._admission, asked.job.surroundings
        if shell and (why := why or self._without_surroundings(asked.job, caller)):
            asked = asked.with_job(asked.job.changed(surroundings=None))
        request, rewrite = admission.rewrite(asked)
        size = sweeps.checked_size(request, self._jobs_per_request)
        first = next(sweeps.members(request, admission)) if size else request
        shared = self.admit(first, caller, is_choice=is_choice, is_member=bool(size))
        admitted, login = shared.admitted, shared.login
        if shell and not why and (late := self._obstacle(admitted, login.user == shell.account)):
            return self._admit(asked, caller, is_choice, late)  # a script reads otherwise then
        notice = f"the job has a login's environment, and not your shell's, as {why}"
        index = admission.backends[admitted.backend].index_variable
        has_no_other = asked.job.sweep.keys() <= {index}
        return Choice(
            request=request,
            rewrite=rewrite,
            is_array=bool(asked.job.script and request.job.sweep and has_no_other),
            size=size,
            shared=shared,
            notices=(notice, *rewrite.notices) if why else rewrite.notices,
        )

    def _without_surroundings(self, job: Job, caller: Caller) -> str:
        """Why none of this caller's jobs can have them. They are for what a shell could run."""
        assert job.surroundings
        if (account := job.surroundings.account) not in caller.accounts:
            return _OTHER_ACCOUNT
        return self._confinement(caller.submitter, account) or ""

    def _obstacle(self, admitted: AdmittedJob, is_same_account: bool) -> str | None:
        """What only admission can tell against the surroundings."""
        if admitted.forwarded:
            return "it goes to another service"
        if not self._admission.backends[admitted.backend].shares_files:
            return "its nodes do not share the cluster's files"
        if not is_same_account:
            return _OTHER_ACCOUNT
        if admitted.launch.sandbox:
            return "it runs in a sandbox"
        return None if admitted.job.surroundings else "the site leaves that out"


def _none_can(refusals: dict[str, BesgateError]) -> BesgateError:
    errors = list(refusals.values())
    if len(set(map(str, errors))) == 1:
        return errors[0]
    kind = next(kind for kind in _REFUSALS if any(isinstance(error, kind) for error in errors))
    causes = " ".join(f"[{name}] {error}." for name, error in refusals.items())
    names = dict.fromkeys(name for error in errors for name in error.names)
    return kind(f"no backend can take the job. {causes}", names)
