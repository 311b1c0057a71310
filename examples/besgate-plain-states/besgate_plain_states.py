"""A state model with few words. A site picks it with `jobs.state_model = "plain"`."""

from besgate.hookspecs import StateModel, Status, hookimpl
from besgate.model import Phase, State


class Plain(StateModel):
    name = "plain"
    namespace = "urn:example:states"

    def status(self, phase: Phase, previous: State) -> Status:
        # BES has no way back to Pending, so a job that is queued again stays Running.
        state = State.RUNNING if phase is Phase.EXECUTING else previous
        return Status(state, "Paused" if phase in (Phase.HELD, Phase.SUSPENDED) else None)


@hookimpl
def besgate_state_models() -> list[StateModel]:
    return [Plain()]
