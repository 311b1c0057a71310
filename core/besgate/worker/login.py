"""An account, as a fresh login would find it."""

import grp
import os
import pwd

from attrs import frozen

from besgate.worker.launcher import login_environment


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
        try:
            group = grp.getgrgid(os.getgid()).gr_name
        except KeyError:
            group = str(os.getgid())
        try:
            entry = pwd.getpwuid(os.getuid())
        except KeyError:  # as in a container that is given an arbitrary uid
            return cls(str(os.getuid()), os.environ.get("HOME", "/"), "/bin/sh", group)
        return cls(entry.pw_name, entry.pw_dir, entry.pw_shell or "/bin/sh", group)

    @property
    def environment(self) -> dict[str, str]:
        return login_environment(self.user, self.home, self.shell)
