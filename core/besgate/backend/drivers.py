"""Loading a driver by its name, through stevedore."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NoReturn

from stevedore.driver import DriverManager

from besgate.backend.interface import Backend
from besgate.model import ConfigError, codec

GROUP = "besgate.backends"


def open_driver(
    name: str,
    settings: Mapping[str, Any],
    *,
    wake: Callable[[], None] = lambda: None,
    path: str = "",
) -> Backend[Any]:
    """Make an instance of an installed driver from a table of its settings, or raise `ConfigError`.
    `path` is what errors call that table."""
    driver = load_driver(name)
    return driver(codec.load(dict(settings), driver.settings_class, path=path), wake)


def driver_name(backend: str, table: Mapping[str, Any]) -> str:
    return str(table.get("driver", backend))


def open_backend(
    name: str, table: Mapping[str, Any], wake: Callable[[], None] = lambda: None
) -> Backend[Any]:
    """Make the backend that a `[backends.NAME]` table describes."""
    settings = {key: value for key, value in table.items() if key != "driver"}
    return open_driver(driver_name(name, table), settings, wake=wake, path=f"backends.{name}")


@cache  # reading every distribution's entry points is slow
def load_driver(name: str) -> type[Backend[Any]]:
    installed = [entry.name for entry in entry_points(group=GROUP)]
    if name not in installed:
        raise ConfigError(
            f"no driver {name!r} is installed; {codec.suggest(name, installed)} "
            "(each scheduler's comes in its own package, and a backend's `driver` key names it)"
        )
    if installed.count(name) > 1:
        raise ConfigError(f"several installed packages provide the driver {name!r}")
    driver: object = DriverManager(GROUP, name, on_load_failure_callback=failed_to_load).driver
    if not (inspect.isclass(driver) and issubclass(driver, Backend)):
        raise ConfigError(f"the driver {name!r} is not a subclass of besgate.backend.Backend")
    if missing := driver.__abstractmethods__:
        raise ConfigError(f"the driver {name!r} does not define {', '.join(sorted(missing))}")
    return driver


def failed_to_load(_: object, entry: EntryPoint, error: BaseException) -> NoReturn:
    raise ConfigError(f"the plugin {entry.name!r} ({entry.value}) failed to load: {error!r}")
