"""The only part of a site's service that stays root. It uses the standard library alone.

    python -I -S launcher.py RULES_JSON COMMAND...

It runs COMMAND as the service's account, passes signals on to it, and ends when that does. COMMAND
gets a socket as descriptor 3, on which it can ask for one thing: a worker as some account.

A request is the account's name, with two descriptors. The first is the tether: the verdict goes
there as a line of JSON, it then becomes the worker's output, and the worker is killed when its
other end closes. The second becomes the worker's input; without it, only the verdict is given.

Nothing else comes from the service: not the program, its arguments or its environment.
"""

import contextlib
import grp
import json
import os
import pwd
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

SOCKET = 3

_PATH = "/usr/local/bin:/usr/bin:/bin"
_NOBODY = (65534, 2**32 - 2)
_NO_LOGIN = ("nologin", "false", "git-shell", "rbash", "rksh", "rssh", "rzsh", "scponly")
_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_MAX_NAME = 256


class LaunchRules(NamedTuple):
    service_user: str
    min_uid: int
    group: str | None
    max_tethers: int


class _NotEligible(Exception):
    pass


def login_environment(user: str, home: str, shell: str) -> dict[str, str]:
    return {"HOME": home, "USER": user, "LOGNAME": user, "SHELL": shell, "PATH": _PATH}


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def eligible(name: str, rules: LaunchRules) -> pwd.struct_passwd:
    """The account, if a person could log in to it. A locked password alone does not stop a key."""
    try:
        account = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise _NotEligible("there is no such account") from None
    if account.pw_name != name:  # a directory that ignores case must not give it a second name
        raise _NotEligible(f"its name is {account.pw_name}")
    if account.pw_uid == pwd.getpwnam(rules.service_user).pw_uid:
        raise _NotEligible("it is the service's own")
    if account.pw_uid < max(rules.min_uid, 1) or account.pw_uid in _NOBODY:
        raise _NotEligible("it is a system account")
    shell = account.pw_shell or "/bin/sh"
    if Path(shell).name in _NO_LOGIN or shell not in Path("/etc/shells").read_text().splitlines():
        raise _NotEligible(f"its shell, {shell}, is not a login shell")
    if rules.group and grp.getgrnam(rules.group).gr_gid not in _groups(account):
        raise _NotEligible(f"it is not in the group {rules.group}")
    if _has_expired(name):
        raise _NotEligible("it has expired")
    return account


def _groups(account: pwd.struct_passwd) -> list[int]:
    return os.getgrouplist(account.pw_name, account.pw_gid)


def _has_expired(name: str) -> bool:
    """By shadow(5): on its expiry date, or once a password that must be changed no longer can."""
    command = ["getent", "--", "shadow", name]
    entry = subprocess.run(command, env={"PATH": _PATH}, capture_output=True, check=False).stdout
    fields = [*entry.split(b":"), *[b""] * 8]
    changed, lasts, grace, expires = (int(fields[place] or -1) for place in (2, 4, 6, 7))
    today = time.time() // 86400
    if changed > 0 and lasts >= 0 and grace >= 0 and today > changed + lasts + grace:
        return True
    return 0 <= expires <= today


def become(account: pwd.struct_passwd) -> None:
    """Give up root, with no way back."""
    uid, gid = account.pw_uid, account.pw_gid
    os.setgroups(_groups(account))
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def _run(account: pwd.struct_passwd, command: list[str], variables: dict[str, str]) -> NoReturn:
    become(account)
    try:
        os.execve(command[0], command, variables)
    except OSError as error:
        raise OSError(f"{account.pw_name} cannot run {command[0]}: {error.strerror}") from None


def _fork(child: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        os.setsid()
        os.chdir("/")
        os.umask(0o022)
        child()
    except BaseException as error:
        os.write(2, f"besgate: {error}\n".encode(errors="replace"))
    finally:
        os._exit(1)


def _kill(pid: int) -> None:
    """Its process group too, which holds a transfer's helpers, but never a job."""
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _start_service(rules: LaunchRules, command: list[str], requests: int) -> None:
    account = pwd.getpwnam(rules.service_user)
    os.dup2(requests, SOCKET)
    os.closerange(SOCKET + 1, os.sysconf("SC_OPEN_MAX"))
    own = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    _run(account, command, {**os.environ, **own})


def _start_worker(rules: LaunchRules, name: str, tether: int, channel: int | None = None) -> None:
    """In a process of its own, as a name service can take any time to answer."""
    os.dup2(tether, 1)
    os.dup2(tether, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY) if channel is None else channel, 0)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    try:
        account = eligible(name, rules)
    except _NotEligible as refusal:
        os.write(1, json.dumps({"refusal": str(refusal)}).encode() + b"\n")
        return
    login = {"user": name, "home": account.pw_dir, "shell": account.pw_shell or "/bin/sh"}
    group = group_name(account.pw_gid)
    ids = [account.pw_uid, account.pw_gid, *sorted(_groups(account))]
    os.write(1, json.dumps({**login, "group": group, "ids": ids}).encode() + b"\n")
    if channel is not None:
        worker = [sys.executable, "-I", "-X", "utf8", "-m", "besgate.worker", f"worker for {name}"]
        _run(account, worker, login_environment(**login))


class _RootProcess:
    def __init__(self, rules: LaunchRules, command: list[str]) -> None:
        self._rules = rules
        self._workers: dict[int, int] = {}
        """Pids by tether. Each is dropped as it is reaped, so none can be another process's."""
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_PASSED_ON):
            signal.signal(number, lambda *_: None)
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._service = _fork(lambda: _start_service(rules, command, theirs.fileno()))

    def run(self) -> NoReturn:
        while True:
            events = select.poll()
            events.register(self._signals, select.POLLIN)
            if self._requests.fileno() >= 0:
                events.register(self._requests, select.POLLIN)
            for tether in self._workers:
                events.register(tether, 0)  # it is never read, and only its closing is reported
            ready = {descriptor for descriptor, _ in events.poll()}
            for tether in ready & self._workers.keys():
                _kill(self._end_tether(tether))
            if self._signals in ready:
                self._handle_signals()
            if self._requests.fileno() in ready:
                self._take_request()

    def _take_request(self) -> None:
        name, descriptors, flags, _ = socket.recv_fds(self._requests, _MAX_NAME, 2)
        if not (name or descriptors):
            self._requests.close()  # the service is ending
        whole = descriptors and not flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC)
        if whole and len(self._workers) < self._rules.max_tethers:
            account = os.fsdecode(name)
            with contextlib.suppress(OSError):  # the tether then closes with no verdict
                pid = _fork(lambda: _start_worker(self._rules, account, *descriptors))
                self._workers[descriptors.pop(0)] = pid
        for descriptor in descriptors:
            os.close(descriptor)

    def _end_tether(self, tether: int) -> int:
        os.close(tether)
        return self._workers.pop(tether)

    def _handle_signals(self) -> None:
        for number in os.read(self._signals, 4096):
            if number in _PASSED_ON:
                os.kill(self._service, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self._service:
                for pid in self._workers.values():
                    _kill(pid)
                status = os.waitstatus_to_exitcode(ended[1])
                sys.exit(status if status >= 0 else 128 - status)
            for tether in [tether for tether, pid in self._workers.items() if pid == ended[0]]:
                self._end_tether(tether)


if __name__ == "__main__":
    _RootProcess(LaunchRules(*json.loads(sys.argv[1])), sys.argv[2:]).run()
