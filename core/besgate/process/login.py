"""An account, as a fresh login would find it, or what stands for one where a job is forwarded."""

import json
import os
import pwd
from collections.abc import Mapping

from attrs import frozen

from besgate.model import Resources, codec
from besgate.process.launcher import group_name, login_environment


@frozen
class Login:
    user: str
    home: str
    shell: str
    group: str
    ids: tuple[int, ...] = ()
    """At a site: its uid, its gid and its other groups."""
    since: float = 0
    """When the name was found to have this uid, if it had another before."""

    @classmethod
    def current(cls) -> "Login":
        group = group_name(os.getgid())
        try:
            entry = pwd.getpwuid(os.getuid())
        except KeyError:  # as in a container that is given an arbitrary uid
            return cls(str(os.getuid()), os.environ.get("HOME", "/"), "/bin/sh", group)
        return cls(entry.pw_name, entry.pw_dir, entry.pw_shell or "/bin/sh", group)

    @property
    def environment(self) -> dict[str, str]:
        return login_environment(self.user, self.home, self.shell)


def account_of(backend: str, owner: str) -> str:
    """What stands for a forwarded job's account. No Unix account has a colon in its name."""
    return f"{backend}:{owner}"


def backend_of(account: str) -> str | None:
    """The backend that forwards the account's jobs, or None for a Unix account."""
    return account.partition(":")[0] if ":" in account else None


def options_of(resources: Resources) -> dict[str, str]:
    """Another service takes resources, so a forwarded job has those as its native options."""
    fields = codec.dump(resources, defaults=False)
    return {name: json.dumps(value) for name, value in fields.items()}


def resources_of(options: Mapping[str, str]) -> Resources:
    return codec.load({name: json.loads(text) for name, text in options.items()}, Resources)
