"""What admission, activation and JSDL filters are given, and what they give."""

import random
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import attrs
from attrs import Factory, field, frozen

from besgate.backend import Layout, Settings
from besgate.hookspecs.dialects import ScriptDraft
from besgate.jsdl.xml import Element
from besgate.model import (
    InvalidRequest,
    Job,
    Node,
    Queue,
    Resources,
    ServiceUnavailable,
    UnsupportedFeature,
)
from besgate.model.resources import with_totals

AS_WRITTEN = "as_written"

Hook = TypeVar("Hook", bound=Callable[..., Any])


def reads(*fields: str, all_with: Collection[str] = ()) -> Callable[[Hook], Hook]:
    """Under `@hookimpl`: say which fields of `Job` the hook's answer depends on.

    Of a job that has a field in `all_with`, it may read any. If every hook of admission says what
    it reads, jobs that differ only in unread values, such as their arguments, share one answer: a
    sweep's members, and for up to a second one user's jobs. Otherwise the hooks see each job.
    """
    if unknown := {*fields, *all_with} - attrs.fields_dict(Job).keys():
        raise TypeError(f"a job has no field {min(unknown)!r}")

    def mark(hook: Hook) -> Hook:
        vars(hook).update(reads=fields, reads_all_with=all_with)
        return hook

    return mark


@frozen
class Rewrite:
    """A job as `besgate_rewrite` has made it."""

    job: Job
    notices: tuple[str, ...] = ()
    """Warnings for the user, which are kept with the job."""
    steps: tuple[str, ...] = ()
    """How it was read, in lines for `besgate check`."""


@frozen
class Submitter:
    """Whose job it is."""

    owner: str
    """The name that the job is owned under."""
    identity: str
    """The whole name that their credential proved; for a portal's user, `USER via PORTAL`."""
    account: str | None = None
    """The Unix account that their job runs as, unless its `user` names another."""
    shared_accounts: frozenset[str] = frozenset()
    """Those of their accounts on which they are not known to have a shell of their own."""


@frozen(kw_only=True)
class Applicant:
    """A job that an `ActivationFilter` counts, or decides on. Each member of a sweep is one."""

    id: int
    owner: str
    identity: str | None = None
    """Who submitted it, where the map gave them another name to own it under."""
    account: str
    backend: str
    resources: Resources


class ActivationFilter(ABC):
    """One round of deciding which jobs may go to their schedulers.

    Every active job is counted first. The waiting ones then come in their turn, and each that no
    filter has an obstacle for is counted too. A job is active until its run is over.

    Each owner's come 500 at a time. If a place is freed meanwhile, a new round may begin instead.
    """

    @abstractmethod
    def count(self, job: Applicant) -> None:
        """Note that the job is active."""

    @abstractmethod
    def obstacle(self, job: Applicant) -> str | None:
        """Why the job must go on waiting, or None. It is stored, so keep it from changing often."""


@frozen(kw_only=True)
class Target:
    """The backend that a job is bound for."""

    name: str
    """The backend's name in the configuration."""
    driver: str
    """The name of its driver, or of its `Backend.underlying_driver` if it has one."""
    settings: Settings
    """That driver's settings, as an instance of its `settings_class`."""
    own_settings: Settings = field(default=Factory(attrgetter("settings"), takes_self=True))
    """The backend's own settings, which are the same unless it has an underlying driver."""
    index_variable: str | None = None
    """Its `Backend.index_variable`, if it has one."""
    shares_files: bool = True
    """Whether its jobs see the service's file systems as they run."""
    forwards: bool = False
    """Whether it hands its jobs to another service."""
    _nodes: Callable[[], Sequence[Node] | None] = field(alias="nodes")
    _queues: Callable[[], Sequence[Queue]] = field(alias="queues", default=tuple)
    _advertisement: Callable[[], Element | None] = field(alias="advertisement", default=type(None))

    @property
    def queues(self) -> Sequence[Queue]:
        """The queues as they were last read. Asking never reaches the scheduler."""
        return self._queues()

    @property
    def advertisement(self) -> Element | None:
        """The factory attributes of the service that it forwards to, once they have been read."""
        return self._advertisement()

    @property
    def nodes(self) -> Sequence[Node]:
        """The nodes as they were last read. Asking never reaches the scheduler, and raises
        `ServiceUnavailable` if they have not been read yet."""
        if (nodes := self._nodes()) is None:
            raise ServiceUnavailable(
                f"this job can be placed only by knowing the nodes of backend {self.name!r}, "
                "and its scheduler has not listed them yet"
            )
        return nodes

    def eligible_nodes(self, job: Job) -> Sequence[Node] | None:
        """The nodes that meet the job's `NODE_REQUIREMENTS`, or None if it has none.

        Raises `UnsupportedFeature`, naming the requirement, if no node is left.
        """
        asked = [name for name in _NODE_FIELDS if getattr(job.resources, name)]
        if not asked:
            return None
        nodes = self.nodes
        for name in asked:
            wanted = getattr(job.resources, name)
            offered = sorted({getattr(node, _NODE_FIELDS[name]) or "unknown" for node in nodes})
            accepted = set(wanted) if name == "hosts" else _FAMILIES.get(wanted, {wanted})
            nodes = [node for node in nodes if getattr(node, _NODE_FIELDS[name]) in accepted]
            if not nodes:
                shown = ", ".join(wanted[:10]) if name == "hosts" else wanted
                raise UnsupportedFeature(
                    f"no node of backend {self.name!r} matches {shown}; "
                    f"it has {', '.join(offered[:10]) or 'none'}",
                    [name],
                )
        return nodes

    def pinned_tasks(self, job: Job) -> Mapping[str, int] | None:
        """Choose among the eligible nodes, for a scheduler that takes named nodes but no set to
        choose from. Return the number of tasks by node, or None if any node will do."""
        eligible = self.eligible_nodes(job)
        if eligible is None:
            return None
        # Nothing is known of a node that has never been up, and it must not get every job pinned.
        rivals = (node for node in self.nodes if node.operating_system or job.resources.hosts)
        if {node.name for node in rivals} <= {node.name for node in eligible}:
            return None
        layout = Layout.of(job.resources)
        shuffled = random.sample(eligible, len(eligible))  # or all jobs would wait for one node
        shuffled.sort(key=lambda node: (not node.online, node.cpus_used == node.cpus))
        pinned, left = {}, layout.tasks
        for node in shuffled:
            room = (node.cpus or layout.cpus) // layout.cpus_per_task
            share = layout.tasks // layout.nodes if layout.nodes else min(room, left)
            if 0 < share <= min(room, left):
                pinned[node.name] = share
                left -= share
        if left:
            raise UnsupportedFeature(
                f"the {len(eligible)} matching nodes of backend {self.name!r} cannot hold the job",
                sorted(NODE_REQUIREMENTS & job.resources.requested()),
            )
        return pinned


_NODE_FIELDS = {
    "hosts": "name",
    "operating_system": "operating_system",
    "operating_system_version": "operating_system_version",
    "architecture": "architecture",
}
_FAMILIES = {"x86": {"x86_32", "x86_64"}}

NODE_REQUIREMENTS = frozenset(_NODE_FIELDS)
"""The fields of `Resources` that a filter honours by keeping to `Target.eligible_nodes`."""


@frozen(kw_only=True)
class Translation:
    """One JSDL filter's share of a job's native options."""

    options: Mapping[str, str] = field(factory=dict)
    """Options by name, for the driver to render. They replace an earlier filter's by key."""
    honoured: frozenset[str] = frozenset()
    """The fields of `Resources` that this takes care of, and "native" for `Job.native`."""
    slots: int | None = None
    """How many of the backend's slots the job takes, if that is not one."""
    vetted: frozenset[str] = frozenset()
    """The job's native options that neither hide it from the service, block the submit command nor
    run code outside the job script. Any other passes only by `allow_native`."""
    harmless: frozenset[str] = frozenset()
    """Those of them that also pass for restricted jobs. They give a job nothing, as for mail, or
    only what `besgate_count` counts."""


def keep_as_written(draft: ScriptDraft, options: Mapping[str, str]) -> None:
    """For `Dialect.finish`: keep a request for CPUs and memory in the script's own words. The
    options are named as the JSDL filter has them.

    The fields count a request, but options made from them would spell out what the script left to
    the site's defaults. So the words are kept too, as the native option `as_written`, and the JSDL
    filter passes them on for as long as they say what the fields say. A job under a limit loses
    them, since it must get no more than was counted. Admission filters never see them.
    """
    if draft.settings:
        draft.native[AS_WRITTEN] = shlex.join(f"{name}={text}" for name, text in options.items())


def without_written(job: Job) -> Job:
    """The job, to be translated from its fields alone."""
    if not any(AS_WRITTEN in options for options in job.native.values()):
        return job
    native = {
        driver: {name: text for name, text in options.items() if name != AS_WRITTEN}
        for driver, options in job.native.items()
    }
    return attrs.evolve(job, native={driver: each for driver, each in native.items() if each})


def with_written(job: Job, source: Job, driver: str) -> Job:
    """The job, with what that driver's dialect has kept in `source`."""
    if (text := source.native.get(driver, {}).get(AS_WRITTEN)) is None:
        return job
    options = {**job.native.get(driver, {}), AS_WRITTEN: text}
    return attrs.evolve(job, native={**job.native, driver: options})


def options_as_written(
    job: Job,
    target: Target,
    *,
    groups: Sequence[Collection[str]],
    read: Callable[[Mapping[str, str], ScriptDraft], None],
    translate: Callable[[Job], Mapping[str, str]],
) -> dict[str, str]:
    """For a JSDL filter: what `translate` makes of the job, with the options that its dialect kept.

    Each of the `groups` has the names of options that stand or fall together. They stand if the
    job that `read` makes of the kept options is translated alike.
    """
    options = dict(translate(without_written(job)))
    if (text := job.native.get(target.driver, {}).get(AS_WRITTEN)) is None:
        return options
    draft = ScriptDraft(job=Job("true"), settings=target.settings)
    try:
        written = dict(word.partition("=")[::2] for word in shlex.split(text))
        read(written, draft)
        resources = with_totals(Resources(**draft.resources))
        alike = translate(Job("true", resources=resources, native={target.driver: draft.native}))
    except (ValueError, InvalidRequest) as error:
        raise UnsupportedFeature(f"{AS_WRITTEN!r} is not a request: {error}", ["native"]) from None
    for names in groups:
        if all(options.get(name) == alike.get(name) for name in names):
            options = {name: value for name, value in options.items() if name not in names}
            options |= {name: value for name, value in written.items() if name in names}
    return options
