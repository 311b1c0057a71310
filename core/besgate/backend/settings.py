"""The settings that every backend has."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from attrs import field, frozen
from attrs.validators import ge, gt, optional

from besgate.model import Duration


@frozen(kw_only=True)
class Settings:
    """The keys of a `[backends.NAME]` table. A driver subclasses this to add its own."""

    slots: int = field(default=5000, validator=gt(0))
    """How much may be in the scheduler at once; the rest waits in besgate. A job takes one slot
    unless a filter says more. A user's jobs that have not started get at most half."""
    min_poll_interval: Duration = field(default=0.5, validator=gt(0))
    """The pause between polls just after something changed."""
    max_poll_interval: Duration = field(default=10.0, validator=gt(0))
    """What that pause grows to while nothing changes. It is also the longest back-off."""
    inventory_interval: Duration = field(default=60.0, validator=gt(0))
    """How often the nodes and queues are read."""
    access_interval: Duration = field(default=300.0, validator=gt(0))
    """How often the rules on who may use the queues are read."""
    grace: Duration = field(default=60.0, validator=ge(0))
    """How long a job may be unlisted, or its exit record invisible, before it is judged without."""
    timeout: Duration = field(default=60.0, validator=gt(0))
    """The time limit of one call to the scheduler."""
    allow_native: tuple[str, ...] | None = None
    """The native options that jobs may pass, as shell patterns: `["mail-*", "licenses"]`. By
    default, any that the driver takes; but only harmless ones where a ceiling, quota or template
    applies, and for confined users and shared accounts."""
    default_queue: str | None = None
    """The queue of the jobs that name none."""
    options: Mapping[str, str] = field(factory=dict)
    """Native options for every job, which replace any filter's: `{ qos = "portal" }`."""
    prologue: tuple[str, ...] = ()
    """Shell lines to run before each job's own `setup`."""
    named_resources: Mapping[str, Mapping[str, str]] = field(factory=dict)
    """Native options for each of a job's `named` resources, with its value in place of `{}`: `{
    fpga = { gres = "fpga:{}" } }`. An option that is set already gets it after a comma."""
    max_array_size: int = field(default=1000, validator=gt(0))
    """The most jobs in one native array. 1 sends each by itself; no other number binds a script's
    own array."""
    coalesce: bool = False
    """Whether a user's separate jobs that wait together, and are alike, go as one native array.
    They then share a name in the scheduler, and one that cancels its array there ends them all."""
    poll_by_user: bool | None = None
    """At a site: whether to poll as each user. By default, only if the scheduler hides jobs."""
    preference: float = 0
    """Of the backends that can take a job, the one with the highest gets it."""
    spill_at: int | None = field(default=None, validator=optional(gt(0)))
    """With this many jobs pending, the backend ranks after all that are not full."""
    routed: bool = True
    """If false, the backend gets only the jobs that name it."""
    file_systems: tuple[str, ...] | None = None
    """Which of the service's `file_systems` this backend's nodes have. By default, all."""

    def allows_native(self, name: str) -> bool:
        """Whether `allow_native` has the option, or is not set."""
        allowed = self.allow_native
        return allowed is None or any(fnmatchcase(name, pattern) for pattern in allowed)
