"""An ssh:// URL, and the system's `ssh` as the way to a relay there."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from attrs import frozen

from besgate.model import ConfigError

NOT_INSTALLED = 127

# ssh may put a name into a ProxyCommand, so none has what a shell would act on.
_URL = re.compile(
    r"ssh://(?:(?P<user>\w[\w.+@-]*)@)?(?:(?P<name>\w[\w.+-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+)\])"
    r"(?::(?P<port>[0-9]{1,5}))?/?(?:\?venv=(?P<venv>[^&#\s]+))?",
    re.ASCII,
)
_START = re.compile(r"\A(~[\w.-]*)?/", re.ASCII)
_ROUTE = ("user", "hostname", "port", "proxyjump", "proxycommand")
_PERSIST = "4h"
_LONGEST_FOLDER = 60  # a socket's path has 104 bytes on macOS, and ssh adds to the name

# This goes to sh on its input, so the user's shell, which may be csh or fish, parses none of it.
# The braces make sh read all of it first. The login shell only lends its environment: a profile
# may print or read anything, or become another shell, which then finds the command on its input.
# csh takes no command with -l, and closes what it inherits. Where sh is bash, it would exit at a
# variable that is read-only there. One Python needs its PYTHONHOME, and another's stops it.
_BOOTSTRAP = """\
{{
show='exec /usr/bin/env -u UID -u EUID -u PPID -u SHELLOPTS -u BASHOPTS -u BASH_VERSINFO'
show=$show' /bin/sh -c "echo; echo BESGATE-BEGIN; export -p; echo BESGATE-END"'
command eval "$(
    echo "$show" | case $SHELL in
        (*csh) "$SHELL" -l ;;
        (*) "$SHELL" -l -c "$show" ;;
    esac 2>/dev/null | {{
        while IFS= read -r line && [ "$line" != BESGATE-BEGIN ]; do :; done
        while IFS= read -r line && [ "$line" != BESGATE-END ]; do printf '%s\\n' "$line"; done
    }}
)" 2>/dev/null
for besgate in {places}; do
    command -v "$besgate" >/dev/null || continue
    [ -z "$PYTHONHOME" ] || "$besgate" --version </dev/null >/dev/null 2>&1 || unset PYTHONHOME
    exec "$besgate" serve --relay
done
exit {not_installed}
}}
"""


@frozen(kw_only=True)
class SshTarget:
    host: str
    user: str | None = None
    port: int | None = None
    venv: str | None = None

    @classmethod
    def parse(cls, url: str) -> Self:
        parts = _URL.fullmatch(url)
        if not parts or not 0 < int(parts["port"] or 22) < 65536:
            raise ConfigError(f"{url!r} does not have the form ssh://[USER@]HOST[:PORT]")
        return cls(
            host=parts["name"] or parts["ipv6"],
            user=parts["user"],
            port=int(parts["port"]) if parts["port"] else None,
            venv=unquote(parts["venv"]) if parts["venv"] else None,
        )

    @property
    def url(self) -> str:
        user, port = f"{self.user}@" if self.user else "", f":{self.port}" if self.port else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"ssh://{user}{host}{port}" + (f"?venv={quote(self.venv)}" if self.venv else "")

    @property
    def bootstrap(self) -> bytes:
        places = 'besgate "$HOME/.local/bin/besgate"'
        if self.venv:
            start = _START.match(program := f"{self.venv}/bin/besgate")
            places = (start[0] if start else "~/") + shlex.quote(_START.sub("", program))
        return _BOOTSTRAP.format(places=places, not_installed=NOT_INSTALLED).encode()

    @property
    def how_to_install(self) -> str:
        lack = f"no {self.venv}/bin/besgate" if self.venv else "no besgate in a login shell's PATH"
        return (
            f"{self.host} has {lack}. With Python 3.11 or newer, run there: "
            "`python3 -m venv besgate-venv && besgate-venv/bin/pip install SOURCE "
            "SOURCE/plugins/SCHEDULER`, where SOURCE is the path of a checkout (or install "
            "git+URL and git+URL#subdirectory=plugins/SCHEDULER). Then give `besgate connect` "
            "the flag `--venv besgate-venv`"
        )

    def command(self, *, unattended: bool = False) -> list[str]:
        """One that is `unattended` asks nothing, gives up soon, and leaves no process behind."""
        # A terminal would change the bytes, and a forwarded port may be in use by another login.
        options = ["RequestTTY=no", "RemoteCommand=none", "ClearAllForwardings=yes"]
        configured = self._configuration()
        if configured.get("serveraliveinterval") == "0":
            options += ["ServerAliveInterval=15"]  # or a dead link would never be noticed
        if unattended:
            options += ["BatchMode=yes", "ConnectTimeout=5", "ControlMaster=no"]
        elif sys.platform != "win32":
            options += ["ControlMaster=auto"]
            if configured.get("controlpersist") == "no":
                options += [f"ControlPersist={_PERSIST}"]
        shared = self._own_control_path(configured)
        return [*self._ssh(*shared, *(f"-o{option}" for option in options)), "/bin/sh"]

    def hang_up(self) -> None:
        """Let the shared connection end, unless it is one of the user's own configuration."""
        if shared := self._own_control_path(self._configuration()):
            _run(self._ssh(*shared, "-O", "stop"))

    def _ssh(self, *options: str) -> list[str]:
        if not (ssh := shutil.which("ssh")):
            raise ConfigError("there is no `ssh` in PATH; install OpenSSH's client")
        user = ["-l", self.user] if self.user else []
        port = ["-p", str(self.port)] if self.port else []
        return [ssh, *options, *user, *port, "--", self.host]

    def _configuration(self) -> dict[str, str]:
        """What the user's files say about this host. An error in them shows when ssh connects."""
        lines = (line.partition(" ") for line in _run(self._ssh("-G")).splitlines())
        return {key: value for key, _, value in lines}

    def _own_control_path(self, configured: dict[str, str]) -> list[str]:
        if sys.platform == "win32" or "controlpath" in configured:
            return []
        route = [configured.get(key) for key in _ROUTE]
        name = hashlib.sha256(repr(route).encode()).hexdigest()[:16]
        return ["-S", str(_private_folder() / name).replace("%", "%%")]


def _private_folder() -> Path:
    if sys.platform == "win32":
        raise NotImplementedError("its ssh shares no connections")
    name = f"besgate-ssh-{os.getuid()}"
    for parent in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), tempfile.gettempdir(), "/tmp")):
        if len(bytes(folder := Path(parent, name))) > _LONGEST_FOLDER:
            continue
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, exist_ok=True)
            status = folder.lstat()
            if status.st_uid == os.getuid() and stat.S_IMODE(status.st_mode) == 0o700:
                return folder
    raise ConfigError(f"/tmp/{name} is not yours alone; set ControlPath in ssh's configuration")


def _run(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return done.stdout.decode(errors="replace")
