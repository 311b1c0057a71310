"""What the front and its engine say to each other. All else goes through the store."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping

from besgate.engine.lane import Lane
from besgate.engine.meters import BackendReading, Reading
from besgate.model import Phase, codec

RING = b"."
"""Look into the store: there is something new."""
ASK = b"?"
"""Send a `Reading`, which comes as a line of JSON between the rings."""
WIND_DOWN = b"!"
"""Submit no more."""


class Intercom:
    """The front's end, for the life of one engine."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send, self._heard = send, b""
        self._answer: asyncio.Future[Reading | None] | None = None

    def hear(self, data: bytes) -> None:
        *lines, rest = (self._heard + data).split(b"\n")
        self._heard = rest.lstrip(RING)
        for line in lines:
            self._settle(codec.load(json.loads(line.lstrip(RING)), Reading))

    def hang_up(self) -> None:
        self._settle(None)

    def _settle(self, reading: Reading | None) -> None:
        if answer := self._answer:
            self._answer = None
            answer.set_result(reading)

    async def ask(self, seconds: float) -> Reading | None:
        """None if the engine does not answer in time. All who ask meanwhile share one question."""
        if self._answer is None:
            self._answer = asyncio.get_running_loop().create_future()
            self._send(ASK)
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._answer), seconds)
        return None


def reading_of(
    lanes: Mapping[str, Lane], traffic: Mapping[str, int], winding_down: bool
) -> Reading:
    """The engine's answer to `ASK`."""
    backends = {
        name: BackendReading(
            calls=lane.meters.calls,
            failures={call: dict(kinds) for call, kinds in lane.meters.failures.items()},
            lag=lane.meters.lag,
            slots=lane.settings.slots,
            slots_used=lane.ledger.slot_use().by_owner.total(),
            user_workers_fail=lane.health.user_workers_fail,
            awaiting_directory=len(lane.meters.awaiting_directory),
        )
        for name, lane in lanes.items()
    }
    wound_down = winding_down and not any(
        job.phase is Phase.SUBMITTING and job.tag in lane.busy
        for lane in lanes.values()
        for job in lane.ledger.in_flight.values()
    )
    return Reading(backends=backends, traffic=dict(traffic), wound_down=wound_down)
