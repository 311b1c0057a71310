"""The shell that runs this command: whether it is on the cluster itself, and its state."""

import os
import socket
import sys
from pathlib import Path
from urllib.parse import urlencode

from besgate.client import Client, settings
from besgate.model import InvalidRequest, Surroundings
from besgate.model.access import boot_id
from besgate.model.surroundings import LIMITS, UNLIMITED, pack_variables


def is_on_cluster(client: Client, user: str | None, backend: str | None) -> bool:
    """Only the service knows the job's account, and whether its backend has this shell's files."""
    scheme = client.url.partition(":")[0]
    if sys.platform != "linux" or scheme == "ssh":
        return False
    query = {
        "account": _account(),
        "host": socket.gethostname(),
        "boot_id": boot_id(),
        "via": "personal" if client.url == settings.PERSONAL else scheme == "unix" and "socket",
        "user": user,
        "backend": backend,
    }
    path = f"/me?{urlencode({name: value for name, value in query.items() if value})}"
    try:
        return bool(client.request("GET", path)["on_cluster"])
    except InvalidRequest:  # an older service, which takes no surroundings either
        return False


def surroundings(script_path: str | None) -> Surroundings:
    if sys.platform != "linux":  # no other is ever on the cluster
        raise NotImplementedError
    import grp
    import resource

    os.umask(umask := os.umask(0o077))
    soft = {n: resource.getrlimit(getattr(resource, f"RLIMIT_{n.upper()}"))[0] for n in LIMITS}
    try:
        group = grp.getgrgid(os.getegid()).gr_name
    except KeyError:
        group = str(os.getegid())
    return Surroundings(
        account=_account(),
        variables=pack_variables(_given_environment()),
        limits={name: max(value, UNLIMITED) for name, value in soft.items()},
        umask=umask,
        group=group,
        host=socket.gethostname(),
        script_path=script_path,
    )


def _given_environment() -> dict[str, str]:
    """Not `os.environ`, to which Python may add LC_CTYPE, and `--service` adds its own."""
    entries = Path("/proc/self/environ").read_bytes().decode(errors="surrogateescape").split("\0")
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if equals and name != "BESGATE_TOKEN"}


def _account() -> str:
    if sys.platform != "linux":  # no other is ever on the cluster
        raise NotImplementedError
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
