"""Starting a child process. `logs.become_child` is apart, so that workers load no asyncio."""

import asyncio
import contextlib
import math
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from functools import partial

from attrs import frozen

from besgate.process import logs
from besgate.process.channel import MAX_LINE

_relays: set[asyncio.Task[None]] = set()  # the loop keeps no hold on a task
_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)


def raise_open_files() -> None:
    """Each client takes one, and the usual soft limit is 1,024 for all users together."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES[1], _OPEN_FILES[1]))


def restoring_open_files() -> Callable[[], None] | None:
    """A child's `preexec_fn`. Jobs inherit the limit, and some programs break under a high one."""
    is_raised = resource.getrlimit(resource.RLIMIT_NOFILE) != _OPEN_FILES
    return partial(resource.setrlimit, resource.RLIMIT_NOFILE, _OPEN_FILES) if is_raised else None


def relay_output(
    output: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    fields: Mapping[str, object],
    max_lines: float = math.inf,
) -> asyncio.Task[None]:
    """Put what a worker prints into our own log, so that it never writes there itself."""

    async def relay() -> None:
        left = max_lines
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while (left := left - 1) >= 0:
                with contextlib.suppress(ValueError):  # too long a line, which is skipped
                    if not (line := await output.readline()):
                        return
                    logs.pass_on(line, fields)
            while await output.read(65536):
                await asyncio.sleep(0.1)

    _relays.add(task := asyncio.create_task(relay()))
    task.add_done_callback(_relays.discard)
    return task


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the current directory, which may be anyone's, off the module path.
    return [sys.executable, "-P", "-X", "utf8", "-m", module, *arguments]


@frozen
class Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def start(
        cls,
        module: str,
        *arguments: str,
        environment: Mapping[str, str] | None = None,
        keep: tuple[int, ...] = (),
        logged_with: Mapping[str, object] | None = None,
    ) -> "Child":
        """With `logged_with`, its output becomes entries of our log that have these fields."""
        if environment is None:  # ours, but a worker has no business with the database
            environment = {k: v for k, v in os.environ.items() if k != "PGPASSWORD"}
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as stack:
            output = None
            if logged_with:
                heard, output = socket.socketpair()
                stack.enter_context(output)
                relay_output(*await asyncio.open_connection(sock=heard), logged_with)
            process = await asyncio.create_subprocess_exec(
                *python_command(module, *arguments),
                stdin=theirs.fileno(),
                stdout=output.fileno() if output else None,
                stderr=output.fileno() if output else None,
                env=environment,
                pass_fds=keep,
                preexec_fn=restoring_open_files(),
                start_new_session=True,  # Ctrl-C is for the parent to act on
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_LINE)
        return cls(process, reader, writer)

    def kill(self) -> None:
        self.writer.close()
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with what a transfer has started

    async def wait(self) -> int:
        return await self.process.wait()
