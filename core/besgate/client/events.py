"""Reading the service's stream of events, across its reconnections and the service's restarts."""

import contextlib
import json
import math
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from besgate.client.transport import CutOff, Transport
from besgate.model import ServiceUnavailable

_Message = dict[str, str]
_MOST_SILENT_STREAMS = 3


class EventStream:
    """A cursor is an event's number. No request waits for news for over `longest_wait` seconds."""

    def __init__(self, transport: Transport, longest_wait: float) -> None:
        self._transport, self._longest_wait = transport, longest_wait

    def cursor(self) -> int:
        """The number of the newest event."""
        *_, (_, newest) = self.batches(seconds=0)
        return newest

    def batches(
        self,
        job_ids: Sequence[int] = (),
        *,
        members: bool = False,
        after: int | None = None,
        seconds: float = math.inf,
        patience: float = math.inf,
    ) -> Generator[tuple[list[Any], int], None, None]:
        """Events that came together, as plain data, with the cursor past them. There may be none.

        It goes on until the named jobs have ended or the time is up.
        """
        wanted = {"jobs": ",".join(map(str, job_ids)) or None, "members": str(members).lower()}
        deadline, has_ended, silent = time.monotonic() + seconds, False, 0
        while not has_ended:
            wait = min(max(deadline - time.monotonic(), 0), self._longest_wait)
            query = {**wanted, "after": after, "wait": f"{wait:.3f}"}
            silent += 1
            with contextlib.suppress(CutOff):
                chunks = self._transport.stream("GET", "/events", query=query, patience=patience)
                for messages in _messages(chunks):
                    has_ended = any(message.get("event") == "end" for message in messages)
                    if numbers := [message["id"] for message in messages if "id" in message]:
                        after, silent = int(numbers[-1]), 0
                        yield [json.loads(m["data"]) for m in messages if m.get("data")], after
            # The service begins each stream with a cursor. A hotel's login page does not.
            if silent >= _MOST_SILENT_STREAMS:
                url = self._transport.url
                raise ServiceUnavailable(f"{url} does not send events as besgate does")
            if not silent and time.monotonic() >= deadline:
                return


def _messages(chunks: Iterable[bytes]) -> Iterator[list[_Message]]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n\n")
        yield [_fields(message.decode(errors="replace")) for message in whole]


def _fields(message: str) -> _Message:
    fields = (line.partition(":") for line in message.split("\n"))
    return {name: value.strip() for name, _, value in fields}
