"""Fork a `job_monitor` for each job, as starting Python costs more than all else in a short one.

Standard input is a socket to the backend. A request is the job's directory and the monitor's
arguments, with NULs between them, and brings the status file and the log as descriptors. The reply
is the monitor's pid, or why there is none. A byte on standard output says that a monitor has ended.
"""

import contextlib
import os
import signal
import socket
import sys

import job_monitor  # type: ignore[import-not-found]  # beside this file, and without besgate

_MAX_REQUEST = 1 << 16


def _reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    with contextlib.suppress(OSError):
        os.write(1, b".")


def _become_monitor(request: bytes, status: int, log: int) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        for descriptor, own in enumerate((status, log, log)):
            os.dup2(own, descriptor)
        os.close(status)
        os.close(log)
        directory, *arguments = os.fsdecode(request).split("\0")
        os.chdir(directory)
        job_monitor.main(*arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def main() -> None:
    backend = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        request, descriptors, *_ = socket.recv_fds(backend, _MAX_REQUEST, 2)
        if not request:
            return
        try:
            if not (pid := os.fork()):
                _become_monitor(request, *descriptors)
            reply = str(pid)
        except OSError as error:
            reply = str(error)
        for descriptor in descriptors:
            os.close(descriptor)
        backend.sendall(reply.encode())


if __name__ == "__main__":
    main()
