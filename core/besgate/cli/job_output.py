"""Passing on a job's output as it grows."""

import codecs
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, takewhile

import click

from besgate.cli.output import warn
from besgate.cli.progress import status_line
from besgate.client import Client
from besgate.client.client import Stream
from besgate.client.look_up import get_all
from besgate.model import JobInfo, ServiceUnavailable

Sink = Callable[[Stream, bytes], None]

STREAMS: tuple[Stream, ...] = ("stdout", "stderr")

_QUICKEST_POLL, _SLOWEST_POLL = 0.2, 2.0
_LOOK_AHEAD = 50
_OVERLAP = 16 * 1024


def to_own_streams(stream: Stream, chunk: bytes) -> None:
    target = (sys.stdout if stream == "stdout" else sys.stderr).buffer
    target.write(chunk)
    target.flush()


def as_json_lines() -> Sink:
    # A chunk may end in the middle of a character.
    decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in STREAMS}
    return lambda stream, chunk: click.echo(
        json.dumps({"stream": stream, "text": decoders[stream].decode(chunk)})
    )


def copy_output(client: Client, job_id: int, sink: Sink, *, follow: bool) -> JobInfo:
    """Copy what the job has written, and with `follow` all that it will. Returns its last state.

    A sweep's output is its members', one after the other.
    """
    if not (job := client.get(job_id)).members:
        return _copy_one(client, job, sink, follow)
    ids = job.member_ids
    while ids:
        whole = ids
        if follow and not job.state.ended:
            ahead = get_all(client, ids[:_LOOK_AHEAD])
            whole = ids[: len(list(takewhile(lambda member: member.state.ended, ahead)))]
        for _, stream, chunk in client.read_outputs(whole):
            sink(stream, chunk)
        if not whole:
            _copy_one(client, client.get(ids[0]), sink, follow)
        ids = ids[len(whole) or 1 :]
    return client.get(job_id)


class _Tail:
    """One stream. Each read begins before the last one's end, to see if that has changed."""

    def __init__(self, client: Client, job_id: int, stream: Stream) -> None:
        self.stream = stream
        self._read = partial(client.read_output, job_id, stream)
        self._offset, self._last = 0, b""

    def read(self) -> Iterator[tuple[bytes, bool]]:
        """What is new, in pieces, each with whether it is the start of a rewritten file."""
        chunks, head = self._read(offset=self._offset - len(self._last)), b""
        while len(head) < len(self._last) and (chunk := next(chunks, b"")):
            head += chunk
        starts_over = not head.startswith(self._last)
        new = self._read() if starts_over else chain([head[len(self._last) :]], chunks)
        for chunk in filter(None, new):
            if starts_over:
                self._offset, self._last = 0, b""
            self._offset += len(chunk)
            self._last = (self._last + chunk)[-_OVERLAP:]
            yield chunk, starts_over
            starts_over = False


def _copy_one(client: Client, job: JobInfo, sink: Sink, follow: bool) -> JobInfo:
    tails, pause, line_is_open = [_Tail(client, job.id, name) for name in STREAMS], 0.0, False
    with status_line() as show:
        while True:
            # The state comes first, so that the output read after an end is all of it.
            job = client.get(job.id, wait=pause) if pause else job
            pause = min(max(1.3 * pause, _QUICKEST_POLL), _SLOWEST_POLL)
            try:
                for tail in tails:
                    for chunk, starts_over in tail.read():
                        show(None)
                        if starts_over:
                            warn(f"job {job.id} has rewritten its {tail.stream}; starting over")
                        sink(tail.stream, chunk)
                        pause, line_is_open = _QUICKEST_POLL, not chunk.endswith(b"\n")
            except ServiceUnavailable:  # as while a service that it was forwarded to restarts
                if job.state.ended or not follow:
                    raise
            if job.state.ended or not follow:
                return job
            show(None if line_is_open else job)
