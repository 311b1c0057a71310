"""The state model of the HPC File Staging Profile, in which staging in is a part of Running."""

from besgate.hookspecs import StateModel, Status, hookimpl
from besgate.model import Phase, State

# As UNICORE spells them, and so as clients look for them.
_RUNNING = {
    Phase.STAGING_IN: "Staging-In",
    Phase.EXECUTING: "Executing",
    Phase.SUSPENDED: "Suspended",
    Phase.STAGING_OUT: "Staging-Out",
}


class FileStagingModel(StateModel):
    name = "gfd135"
    namespace = "http://schemas.ogf.org/hpcp/2007/01/fs"

    def status(self, phase: Phase, previous: State) -> Status:
        if phase in _RUNNING:
            return Status(State.RUNNING, _RUNNING[phase])
        if phase is Phase.HELD:
            return Status(previous, "Held")
        queued = phase is Phase.QUEUED or previous is State.RUNNING
        return Status(previous, "Queued" if queued else None)


@hookimpl
def besgate_state_models() -> list[StateModel]:
    return [FileStagingModel()]
