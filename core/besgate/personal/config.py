"""The personal service's configuration: the user's own file, with what such a service needs."""

from typing import Any

import attrs
import tomlkit

from besgate.client.settings import personal_config_file
from besgate.config import Config, load_config
from besgate.model import ConfigError, Role, check_trusted, codec, own_files
from besgate.personal.detection import detect_driver
from besgate.personal.locate import personal_state
from besgate.process.login import Login

_IDLE_SECONDS = 3600.0
_SERVER_KEYS = (
    "name",
    "max_request_size",
    "client_timeout",
    "stop_timeout",
    "stop_when_idle",
    "log_level",
)


def choose_driver(driver: str) -> bool:
    """Make it the default in the user's file, and say if that is a change.

    The file's other backends stay, as they may have unfinished jobs.
    """
    path = personal_config_file()
    name = load_config(path if path.exists() else None, driver=driver).default_backend
    if _written().get("backends") and load_config(path).default_backend == name:
        return False
    document: Any = tomlkit.parse(codec.decode(path.read_bytes()) if path.exists() else "")
    document.setdefault("jobs", {})["default_backend"] = name
    document.setdefault("backends", tomlkit.table(is_super_table=True)).setdefault(name, {})
    own_files.make_private(path.parent)
    own_files.replace_file(path.resolve(), tomlkit.dumps(document))
    return True


def personal_config() -> Config:
    path = personal_config_file()
    check_trusted(path)
    if not _written().get("backends"):
        choose_driver(detect_driver())
    config, written = load_config(path, state=personal_state(), for_oneself=True), _written()
    if unfit := [key for key in written.get("server", ()) if key not in _SERVER_KEYS]:
        raise ConfigError(
            f"{path}: server.{unfit[0]} is not for a personal service, which listens only on a "
            "Unix socket of its own"
        )
    idle = config.server.stop_when_idle or _IDLE_SECONDS
    owner = {"identity": f"unix:{Login.current().user}", "role": Role.ADMIN.value}
    return attrs.evolve(
        config,
        server=attrs.evolve(config.server, stop_when_idle=idle),
        plugins={"map": {"rules": [owner]}, **config.plugins},
    )


def _written() -> dict[str, Any]:
    path = personal_config_file()
    return codec.read_toml(path) if path.exists() else {}
