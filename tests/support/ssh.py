"""Login nodes with a real sshd, and a laptop that reaches them, under tests/clusters/contained.

    with ssh.site(cluster.environment) as site:
        site.connect()
        assert site.cli("run", "--", "hostname").returncode == 0

Each node has PID, UTS and mount namespaces of its own. There the account has a throw-away home, and
besgate and the scheduler are only in the environment of a login shell.
"""

import contextlib
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from besgate.testing.service import send_signal
from support import eventually, lines, missing
from support.servers import listening, program
from support.service import BESGATE, free_port, isolated_environment, run_cli

PASSWORD = "open sesame"
NAME = "hpc"
"""In the client's file, and in ssh's as an alias of the node that logins land on."""

_NAMESPACES = ("unshare", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child")
# The shell stays, to reap orphans. Each bindfs has its own locks and caches, as NFS's nolock gives.
_BOOT = """
set -e
hostname {name}
mount --bind {root}/passwd /etc/passwd
mount --bind {root}/shadow /etc/shadow
mount -t tmpfs run /run
mkdir /run/sshd
{mount}
{sshd} -D -f {root}/sshd_config -p {port} -E {root}/{name}.log &
wait
"""
_SSHD = """
ListenAddress 127.0.0.1
HostKey {root}/key
AuthorizedKeysFile {root}/key.pub
PidFile none
StrictModes no
PermitRootLogin yes
Banner {root}/banner
AllowStreamLocalForwarding no
AllowTcpForwarding {forwarding}
"""
_CLIENT = """
Host {alias}
    HostName 127.0.0.1
    Port {port}
"""
_EVERY_HOST = """
Host *
    User {user}
    IdentityFile {key}
    IdentityAgent none
    HostKeyAlias site
    UserKnownHostsFile {root}/known_hosts
"""


class Node:
    def __init__(self, name, port, process):
        self.name, self.port, self._process = name, port, process

    def processes(self, *words):
        """Those with any of these in their command line."""
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if any(w in " ".join(process.cmdline()) for w in words) else []
        return found

    def service(self):
        """The personal service's front first, and then all its children."""
        found = []
        for front in self.processes("besgate.personal"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "besgate.personal.standby" not in " ".join(front.cmdline()):
                    found += [front, *front.children(recursive=True)]
        return found

    def power_off(self):
        everything = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        eventually(lambda: not any(map(is_alive, everything)))


class Site:
    def __init__(self, root, stack, environment, user):
        self.root, self.home, self._stack = root, root / "home", stack
        self._account = pwd.getpwnam(user)
        self.nodes = []
        self.environment = isolated_environment(root / "laptop") | {
            "PATH": f"{root}/laptop/bin:{os.environ['PATH']}",
            "XDG_RUNTIME_DIR": str(root / "laptop"),
        }
        self.state = self.home / ".local/state/besgate/personal"
        self.config = self.home / ".config/besgate/personal.toml"
        for folder in ("laptop/bin", "home/.ssh", "home/.config/fish"):
            (root / folder).mkdir(parents=True)
        subprocess.run([program("ssh-keygen"), "-qted25519", "-N", "", "-f", root / "key"])
        (root / "known_hosts").write_text(f"site {(root / 'key.pub').read_text()}")
        (root / "banner").write_text("Authorised users only\n")
        # ssh takes no notice of $HOME.
        wrapper = f'exec {program("ssh")} -F {root}/laptop/ssh_config "$@"'
        write_script(root / "laptop/bin/ssh", wrapper)
        self.use_shell("bash")
        hashed = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
        (root / "shadow").write_text(f"{user}:{hashed}:::::::\n")
        self.login_environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        self.login_environment |= {"XDG_RUNTIME_DIR": "/run"} | environment
        self.write_profiles(self.login_environment)

    def use_shell(self, shell):
        user, _, uid, gid, *_ = self._account
        others = [line for line in lines(Path("/etc/passwd")) if not line.startswith(f"{user}:")]
        own = f"{user}:x:{uid}:{gid}::{self.home}:{program(shell)}"
        (self.root / "passwd").write_text("\n".join([own, *others, ""]))

    def write_profiles(self, variables):
        """For each kind of shell, and as noisy as real ones."""
        pairs = [(name, shlex.quote(value)) for name, value in variables.items()]
        noise = "echo Welcome; printf 'no line end'\n"
        for file, text in {
            ".profile": noise + "".join(f"export {n}={v}\n" for n, v in pairs) + "read answer\n",
            ".bashrc": noise,
            ".login": noise + "".join(f"setenv {n} {v}\n" for n, v in pairs),
            ".cshrc": noise,
            ".config/fish/config.fish": noise
            + "".join(f"status is-login; and export {n}={v}\n" for n, v in pairs),
        }.items():
            (self.home / file).write_text(text)

    def add_node(self, *, network_home=False, forwarding=False):
        """Logins land on it from now on."""
        name, port, root = f"login{len(self.nodes) + 1}", free_port(), self.root
        if network_home and not os.access("/dev/fuse", os.W_OK):
            missing("FUSE")
        mount = f"{program('bindfs')} {self.home} {self.home}" if network_home else ""
        sshd = _SSHD.format(root=root, forwarding="yes" if forwarding else "no")
        (root / "sshd_config").write_text(sshd)
        boot = _BOOT.format(name=name, root=root, port=port, mount=mount, sshd=program("sshd"))
        self._give_home()
        process = self._stack.enter_context(listening([*_NAMESPACES, "bash", "-c", boot], port))
        self.nodes.append(node := Node(name, port, process))
        self._stack.callback(self._shut_down, node, process)
        self.land_on(node)
        return node

    def _shut_down(self, node, process):
        if process.poll() is None:
            node.power_off()

    def land_on(self, node, options=""):
        """`options` are more lines for the alias, in the laptop's ssh_config."""
        config = f"Host {NAME}\n{options}\n" + _CLIENT.format(alias=NAME, port=node.port)
        (self.root / "laptop/ssh_config").write_text(config + self._ssh_config(self.root / "key"))

    def trust_each_other(self):
        """Let the account go from node to node with no prompt."""
        key = shutil.copy(self.root / "key", self.home / ".ssh/key")
        (self.home / ".ssh/config").write_text(self._ssh_config(key))
        self._give_home()

    def _ssh_config(self, key):
        aliases = "".join(_CLIENT.format(alias=node.name, port=node.port) for node in self.nodes)
        return aliases + _EVERY_HOST.format(user=self._account.pw_name, key=key, root=self.root)

    def _give_home(self):
        for path in (self.home, *self.home.rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                os.lchown(path, self._account.pw_uid, self._account.pw_gid)

    def connect(self, *flags):
        done = self.cli("connect", NAME, f"ssh://{NAME}", *flags)
        assert done.returncode == 0, done.stderr
        return done

    def cli(self, *arguments, **options):
        """besgate, on the laptop."""
        return run_cli(*arguments, environment=self.environment, **options)

    def start_cli(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*BESGATE, *map(str, arguments)]
        process = subprocess.Popen(command, env=self.environment, **pipes, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run_there(self, *command):
        """In a login shell that is like sh."""
        remote = f"$SHELL -l -c {shlex.quote(f'echo; echo ---; {shlex.join(map(str, command))}')}"
        done = subprocess.run(
            [self.root / "laptop/bin/ssh", "-qn", NAME, remote], capture_output=True, text=True
        )
        done.stdout = done.stdout.partition("---\n")[2]
        return done

    def logins(self):
        logs = (lines(self.root / f"{node.name}.log") for node in self.nodes)
        return sum(line.startswith("Accepted") for log in logs for line in log)


@contextlib.contextmanager
def site(environment=None, *, user="root", **first_node):
    """`environment` is a login's, such as `cluster.environment`. Any `user` but root must exist."""
    if not os.environ.get("BESGATE_CONTAINED"):
        missing("root, to start login nodes under tests/clusters/contained")
    with contextlib.ExitStack() as stack:
        # Short, for sockets, and open to the account.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ssh-", dir="/tmp")))
        root.chmod(0o755)
        made = Site(root, stack, environment or {}, user)
        stack.callback(_after, made)
        made.add_node(**first_node)
        yield made


def _after(site):
    print(*lines(site.state / "service.log"), sep="\n")
    for address in site.state.glob("tenures/*/address"):
        shutil.rmtree(Path(address.read_text()).parent, ignore_errors=True)


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def send(processes, number=signal.SIGKILL):
    assert processes
    send_signal(processes, number)
