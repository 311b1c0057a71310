"""What a Torque site says of itself."""

from attrs import field, frozen
from attrs.validators import gt, optional

from besgate.backend import PosixBatchSettings


@frozen(kw_only=True)
class TorqueSettings(PosixBatchSettings):
    cpus_per_node: int | None = field(default=None, validator=optional(gt(0)))
    """How many CPUs go on one node when a job leaves that open. By default, all of them."""
    idle_slot_limit: int = field(default=300, validator=gt(0))
    """The server's: how many of an array's waiting members it lists. No array has more."""
