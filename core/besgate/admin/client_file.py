"""`client.toml`, by which the administrator's client finds the service."""

import contextlib
import json
from pathlib import Path

from besgate.admin.users import UserRegistry
from besgate.model import ConfigError, Role, codec, own_files
from besgate.process.login import Login

ADMIN = "admin"


def write_client_file(state: Path, users: UserRegistry, url: str) -> Path:
    """Say where the service listens. The file is also the only place that has the token."""
    path, account = state / own_files.CLIENT_FILE, Login.current().user

    def valid_token() -> str | None:
        with contextlib.suppress(ConfigError):
            token = str(codec.read_toml(path).get("token"))
            return token if users.has_token(token, ADMIN, account) else None
        return None

    while True:  # a replica that starts at the same time may replace the user under us
        token = valid_token() or users.add(ADMIN, account, Role.ADMIN, replace=True)
        settings = {"url": url, "user": ADMIN, "token": token}
        own_files.replace_file(
            path, "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())
        )
        if valid_token():
            return path
