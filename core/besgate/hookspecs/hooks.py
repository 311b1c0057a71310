"""The hooks themselves."""

# mypy: disable-error-code="empty-body"

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pluggy

from besgate.hookspecs.dialects import Dialect
from besgate.hookspecs.filters import ActivationFilter, Rewrite, Submitter, Target, Translation
from besgate.hookspecs.identities import Authenticator, Grant, Identity
from besgate.hookspecs.operations import ActivityOption, RestOperation, SoapOperation, SoapPort
from besgate.hookspecs.site import Context, Site
from besgate.hookspecs.staging import StageIn, StagingProtocol
from besgate.hookspecs.states import StateModel
from besgate.hookspecs.terms import FilterTerm
from besgate.jsdl import JobExtension, Sweep
from besgate.jsdl.xml import Element
from besgate.model import Job, Launch, Resources, State

hookimpl = pluggy.HookimplMarker("besgate")
_hookspec = pluggy.HookspecMarker("besgate")


@_hookspec
def besgate_configure(site: Site) -> object:
    """For a plugin with settings: return an object whose methods are marked `@hookimpl`, or None.

    Called at start-up, in the front and in the engine. The object can have any hook except
    `besgate_state_models`, `besgate_staging_protocols` and `besgate_stage_in`, which are needed
    earlier or in a worker, and must be functions of the module.
    """


@_hookspec
def besgate_load(check: Callable[[Job], None]) -> None:
    """Read the plugin's own files, and raise `ConfigError` if they are wrong.

    Called once every plugin is configured, and again at each SIGHUP. An error stops the start. On
    SIGHUP it is only logged, so change nothing until all has been read. `check` raises if the file
    systems or the backend could never take a job, as far as that is known without its nodes.
    """


@_hookspec
def besgate_authenticators() -> Iterable[Authenticator]:
    """Return the plugin's authenticators. Called once; two with one name stop the service."""


@_hookspec
def besgate_map(identity: Identity) -> Iterable[Grant]:
    """Return what the identity is given: accounts, a role, the right to act for others.

    Called on the event loop for every request, with the identity's whole name. For a portal's user
    it is called again with `USER via PORTAL`, and only the accounts and the owner then count.
    """


@_hookspec
def besgate_sweep(job: Job | None, definition: Element | None) -> Sweep | None:
    """Return the jobs that a request stands for, if it has your kind of sweep, or else None.

    Called with a JSDL `definition` before that is read, and with each `job` once it has been
    rewritten. The other is None, and the first answer counts.
    """


@_hookspec
def besgate_rewrite(job: Job, target: Target, dialects: Sequence[Dialect]) -> Rewrite | None:
    """Return the job that the user meant, as with a script's directives in its fields, or None.

    Called before admission, for each backend that is tried, with what the plugin before returned.
    The result counts as the user's own request, and may be a sweep, whose members are not
    rewritten again. `dialects` has those of all plugins.
    """


@_hookspec
def besgate_admit(job: Job, submitter: Submitter, counted: Resources) -> Job | None:
    """Return a changed job, or None to pass. Raise `UnsupportedFeature` to refuse it.

    Called for every new job (but see `reads`), before its JSDL filters, with what the plugin before
    returned: built-in plugins first, then the others by name. The last result is the job that is
    stored, so a filter that enforces limits should be a `hookimpl(trylast=True)`.
    From the second plugin on, the job has its backend, and that one's default queue.

    The job's `surroundings`, `secret_environment` and `default_environment` hold secrets, so copy
    nothing from them. They can be changed or removed; a sweep has one set for all members.

    A sweep's members are new jobs too, and come on any thread. A job whose resources are changed
    is admitted again, and only the resources of that result count.

    `counted` is the job's resources with what its native options add. Hold that to any limit.
    """


@_hookspec
def besgate_admit_sweep(
    members: Sequence[Job], is_array: bool, in_turn: bool
) -> Mapping[int, Sequence[str | None]] | None:
    """Judge a sweep's admitted members together. Raise to refuse it.

    To change a member, return the target of each of its staging entries, by its index. `is_array`
    says that they are a script's own array, and `in_turn` that each ends before the next begins.
    """


@_hookspec
def besgate_confines(submitter: Submitter) -> str | None:
    """Return why the plugin keeps this user from running what they like, or None if it does not.

    The user reads it after "as": `your jobs run in a sandbox`. A confined user cannot use `besgate
    files`, and by default passes only harmless native options. An answer is reused for a second.

    If a plugin lacks this hook, its `besgate_admit` and `besgate_launch` are asked about a plain
    `/bin/sh` that is never run. It confines those who could not run that as it is.
    """


@_hookspec
def besgate_limits(job: Job, submitter: Submitter) -> str | None:
    """Return which of the plugin's limits applies to an admitted job, or None if none does.

    The user reads it after "as": `a quota applies to the job`. By default such a job passes only
    harmless native options, since others could get round the limit. A plugin that has an
    activation filter and lacks this hook is taken to limit every job.
    """


@_hookspec
def besgate_count(job: Job) -> Resources | None:
    """For a driver: return the job's resources with what its native options add, or None.

    Ceilings and quotas count the result, so round up. The scheduler still gets the options as they
    are. Called only for jobs with native options; the first answer counts.
    """


@_hookspec
def besgate_route(job: Job, target: Target, submitter: Submitter, is_choice: bool) -> float | None:
    """Say whether a job may go to this backend, and how well it would suit.

    Return a number to add to the backend's `preference` for this job, or None. Raise
    `UnsupportedFeature` or `NotAuthorized` to keep the job off it, or `NotAccepting` if it is worth
    trying again later.

    A job that names no backend is admitted for each in turn, and `is_choice` is true. It is false
    in one more call, for the backend that the job gets or names. What the scheduler can judge
    better, refuse only while there is a choice.
    """


@_hookspec
def besgate_rank(
    candidates: Sequence[tuple[Target, float, int]],
    is_choice: bool,
    unfinished: Callable[[str], Mapping[State, int]],
    problem: Callable[[str], str | None],
    until_stored: ExitStack,
) -> Mapping[str, str] | None:
    """Return the candidates' names, the best first, each with its grounds for `besgate check`.

    Called on any thread if several backends are routed, until a plugin answers. Each candidate has
    admitted the job, and comes with what `besgate_route` added and the number of jobs it would get.

    Given a backend's name, `unfinished` counts its stored jobs, which is slow, and `problem` says
    why it does not answer. `until_stored` is closed once these jobs are stored or refused.
    """


@_hookspec
def besgate_activation_filter() -> ActivationFilter:
    """Return a new filter, for one round. If any plugin has this hook, every job must pass it.

    Called in the engine when jobs come or end, and every few seconds while any is kept waiting.
    Nothing else happens meanwhile, so it must be quick.
    """


@_hookspec
def besgate_counted_licences() -> Iterable[str]:
    """Return the names of the licences that the plugin's activation filter counts. No scheduler is
    then asked for them."""


@_hookspec
def besgate_launch(
    job: Job, target: Target, submitter: Submitter, translation: Translation
) -> Launch | None:
    """Return commands to start an admitted job's program through, or None. Raise to refuse it.

    Where several plugins give the same part, the earlier one's command runs the later one's. Of
    feeders, only the first counts. `translation` is what the JSDL filters have made of the job.
    """


@_hookspec
def besgate_tasks(context: Context) -> Iterable[Callable[[], Awaitable[None]]]:
    """Return async functions to run on the front's event loop until the service stops.

    Called once, before the first request, so the plugin's operations may use the context too.

    Among replicas, only the one that runs the engine runs them. They are cancelled when it ceases
    to, and from then on their writes are refused. So each must start from the records, and may be
    started again, as it is after it has raised `ServiceUnavailable`.
    """


@_hookspec
async def besgate_remove_user(is_theirs: Callable[[str], bool]) -> None:
    """End what the plugin keeps for a person who has gone, such as webhooks.

    Called after `besgate user offboard`, and when an account's name is found to have a new uid.
    `is_theirs` takes an owner's name or an account's. It runs as the tasks do, and may be repeated.
    """


@_hookspec
def besgate_job_extensions() -> Iterable[JobExtension[Any]]:
    """Return what the plugin adds to JSDL. Called once; two with one name stop the service."""


@_hookspec
def besgate_dialects() -> Iterable[Dialect]:
    """Return the readers of a scheduler's directives. Two with one name stop the service.

    A script is read before any admission filter, by the dialect of its backend if it has such
    directives, and else by the first other one whose directives it has.
    """


@_hookspec
def besgate_filter_terms() -> Iterable[FilterTerm]:
    """Return the plugin's terms. Called once; two with one name stop the service."""


@_hookspec
def besgate_factory_attributes() -> Iterable[Element]:
    """Return new elements for the factory attributes. Called for each request, on any thread.

    Each is a bes:BESExtension, a bes:BasicResourceAttributesDocument of foreign elements, or is
    foreign itself.
    """


@_hookspec
def besgate_operations() -> Iterable[RestOperation | SoapOperation | SoapPort | ActivityOption]:
    """Return the plugin's operations. Called once; two with one name stop the service.

    The core's own REST and SOAP interfaces are declared with the same classes.
    """


@_hookspec
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    """Translate a job's requirements into native options, or return None to pass.

    Called for every new job before it is acknowledged, so it must be quick and must not call the
    scheduler. Check `target.driver` first. Built-in plugins run first, then those named
    after a driver, then the others by name; the backend's `options` setting has the last word.
    A job with a requirement that no filter honoured is refused. To refuse one yourself, raise
    `UnsupportedFeature` with the names of the fields at fault.
    """


@_hookspec
def besgate_state_models() -> Iterable[StateModel]:
    """Return the state models that the plugin offers.

    Called once at start-up. Two models with one name stop the service.
    """


@_hookspec
def besgate_staging_protocols() -> Iterable[StagingProtocol]:
    """Return the plugin's protocols. Two for one scheme stop the service."""


@_hookspec
def besgate_stage_in(transfer: StageIn) -> bool:
    """See to one source, as a cache would, and return True; or return False to pass.

    Called in the user's worker, until a plugin returns True. The file is then that plugin's to
    delete, unless it hands it over. Raise `TransferError` to fail the job.
    """
