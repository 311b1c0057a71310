"""The backends, as admission and its plugins see them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Self

from attrs import frozen

from besgate.backend import Forwarder, Settings
from besgate.config import Config
from besgate.hookspecs import Target
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import Node, Queue
from besgate.store import Inventory

Inventories = Callable[[str], Inventory | None]
"""Takes a backend's name, and gives its nodes and queues if they are known yet."""


@frozen
class ConfiguredBackend:
    target: Target
    """What plugins are given. If the backend stands in for another driver, this is that one's."""
    settings: Settings
    """The backend's own, in any case."""
    index_variable: str | None

    @classmethod
    def open(cls, config: Config, name: str, inventories: Inventories) -> Self:
        backend = config.open_backend(name)
        driver, settings = backend.underlying_driver or (config.driver(name), backend.settings)

        def nodes() -> Sequence[Node] | None:
            return inventory.nodes if (inventory := inventories(name)) else None

        def queues() -> Sequence[Queue]:
            return inventory.queues if (inventory := inventories(name)) else ()

        def advertisement() -> Element | None:
            document = (inventory := inventories(name)) and inventory.advertisement
            return _parsed(document) if document else None

        target = Target(
            name=name,
            driver=driver,
            settings=settings,
            shares_files=backend.shares_files,
            forwards=isinstance(backend, Forwarder),
            nodes=nodes,
            queues=queues,
            advertisement=advertisement,
        )
        return cls(target, backend.settings, getattr(backend, "index_variable", None))

    @property
    def runs_in_copies(self) -> bool:
        """Whether its nodes get only a copy of a job's directory."""
        return not (self.target.shares_files or self.target.forwards)


@lru_cache(maxsize=64)
def _parsed(document: str) -> Element:
    return xml.parse(document.encode())
