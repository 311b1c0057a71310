"""The service's own interfaces. They reach it as any plugin does, through a `Session`."""

from collections.abc import Sequence

from besgate.fronts import rest
from besgate.fronts.rest import openapi
from besgate.fronts.soap import ports
from besgate.hookspecs import FilterTerm, RestOperation

_OWN = "besgate"


def routes(
    declared: Sequence[tuple[str, object]], terms: Sequence[FilterTerm], version: str
) -> list[tuple[str, RestOperation]]:
    """The core's and those that the plugins have `declared`, each with the name of whose it is."""
    plain = [(_OWN, each) for each in rest.OPERATIONS]
    plain += ((plugin, each) for plugin, each in declared if isinstance(each, RestOperation))
    described = openapi.operation([each for _, each in plain], terms, version)
    return sorted(
        [*plain, (_OWN, described), *ports.routes(declared, _OWN)], key=lambda pair: pair[0] != _OWN
    )
