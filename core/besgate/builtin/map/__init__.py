"""The map from identities to accounts and roles: a grid-mapfile, and rules."""

from pathlib import Path

from attrs import frozen

from besgate.builtin.map.grid_mapfile import GridMapfile
from besgate.builtin.map.rules import Rule
from besgate.hookspecs import Grant, Identity, Site, hookimpl


@frozen(kw_only=True)
class Settings:
    grid_mapfile: Path | None = None
    """A file of subjects and their accounts. It is read again whenever it changes."""
    rules: tuple[Rule, ...] = ()


class Map:
    def __init__(self, site: Site, settings: Settings) -> None:
        self._rules = settings.rules
        path = settings.grid_mapfile
        self._file = GridMapfile(site.path(path)) if path else None

    @hookimpl
    def besgate_load(self) -> None:
        if self._file:
            self._file.read()

    @hookimpl
    def besgate_map(self, identity: Identity) -> list[Grant]:
        listed = [self._file.grant(identity.name)] if self._file else []
        return [*listed, *filter(None, (rule.apply(identity) for rule in self._rules))]


@hookimpl
def besgate_configure(site: Site) -> Map | None:
    settings = site.settings(Settings)
    return Map(site, settings) if settings.rules or settings.grid_mapfile else None
