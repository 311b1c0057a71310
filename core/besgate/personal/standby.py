"""What a personal service leaves behind when it is asked to stop: `standby LEASE`.

Whoever asked may never start the next service, or may start it in a job that then ends. So while
there are unfinished jobs, this starts the service again if it runs nowhere.
"""

import sys
import time
from pathlib import Path

from besgate.model import BesgateError
from besgate.personal.locate import start_service
from besgate.state.lease import StateLease

_LOOK_SECONDS = 3.0
"""Also the least head start of the host that has asked for the service."""


def stand_by(own: StateLease) -> None:
    vacant = None
    while (state_lease := StateLease.newest(own.state)) and not state_lease.has_mark("no-jobs"):
        if holder := state_lease.live_holder():
            if state_lease != own and holder.is_here and state_lease.address:
                return  # that one leaves a standby of its own
        elif state_lease == vacant:
            start_service(own.state)
        else:
            vacant = state_lease
        time.sleep(_LOOK_SECONDS)


if __name__ == "__main__":
    try:
        stand_by(StateLease(Path(sys.argv[1])))
    except (BesgateError, OSError) as error:
        sys.exit(f"the service cannot start again for its unfinished jobs: {error}")
