"""What a plugin is told of the service that it is in."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from attrs import field, frozen

from besgate import jsdl
from besgate.hookspecs.states import StateModel
from besgate.jsdl import JobExtension, xml
from besgate.jsdl.xml import Element
from besgate.model import Job, check_trusted, codec

T = TypeVar("T")


@frozen(kw_only=True)
class Site:
    """The service's configuration, as one plugin sees it."""

    file_systems: Sequence[str]
    """The names of the file systems that jobs can ask for."""
    state_model: StateModel
    """The one that the `jobs.state_model` setting picks."""
    _base: Path = field(alias="base")
    _name: str = field(alias="name")
    _table: Mapping[str, Any] = field(alias="table")
    _extensions: Callable[[], Sequence[JobExtension[Any]]] = field(alias="extensions")

    def settings(self, kind: type[T]) -> T:
        """The plugin's `[plugins.NAME]` table as an attrs class. A wrong key stops the start."""
        return codec.load(dict(self._table), kind, path=f"plugins.{self._name}")

    def path(self, written: Path, *, grants_access: bool = True) -> Path:
        """Where a path in the settings leads, from `~` or the configuration file's directory.

        If it `grants_access`, this raises `ConfigError` where anyone but root and the service could
        change it, or a directory's files. So ask again whenever you read it again.
        """
        path = self._base / written.expanduser()
        if grants_access:
            check_trusted(path)
        return path

    def parse_jsdl(self, content: bytes) -> tuple[Job, Element]:
        """For `besgate_load`: the job in a JSDL document, read with every plugin's extensions, and
        the document's root element."""
        reading = jsdl.read_job(root := xml.parse(content), self._extensions())
        if reading.refusal:
            raise reading.refusal
        return reading.job, root
