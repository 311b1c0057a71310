"""What a JSDL filter is given, and what it gives."""

import random
from collections.abc import Callable, Mapping, Sequence

from attrs import field, frozen

from besgate.backend import Layout, Settings
from besgate.jsdl.xml import Element
from besgate.model import Job, Node, Queue, ServiceUnavailable, UnsupportedFeature


@frozen(kw_only=True)
class Target:
    """The backend that a job is bound for."""

    name: str
    """The backend's name in the configuration."""
    driver: str
    """The name of its driver, or of its `Backend.underlying_driver` if it has one."""
    settings: Settings
    """That driver's settings, as an instance of its `settings_class`."""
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
