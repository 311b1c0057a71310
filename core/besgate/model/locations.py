"""Where the client and the server keep their own files, so that each can find the other's."""

import os
from pathlib import Path

CLIENT_FILE = "client.toml"
SITE_CONFIG = Path("/etc/besgate/besgate.toml")
SITE_SOCKET = Path("/run/besgate/besgate.sock")


def site_has_served() -> bool:
    """Since the machine started. The socket goes with the service, but its directory stays."""
    return SITE_SOCKET.parent.is_dir()


def site_is_installed() -> bool:
    # Unlike `Path.exists`, this does not raise if the directory is closed to users.
    return os.access(SITE_CONFIG, os.F_OK) or site_has_served()


def user_directory(variable: str, fallback: str) -> Path:
    """besgate's folder in one of the XDG base directories."""
    return Path(os.environ.get(variable) or Path.home() / fallback) / "besgate"


def default_state_directory() -> Path:
    return user_directory("XDG_STATE_HOME", ".local/state")


def personal_config_file() -> Path:
    """It is there once the account has a personal service."""
    return user_directory("XDG_CONFIG_HOME", ".config") / "personal.toml"


def make_private(directory: Path) -> None:
    """Make it, and those above it that are missing, closed to others whatever the umask."""
    for each in (*reversed(directory.parents), directory):
        if not each.is_dir():
            each.mkdir(0o700, exist_ok=True)
