"""The service's own interfaces. They reach it as any plugin does, through a `Session`."""

import itertools
from collections.abc import Sequence

from besgate.fronts import rest
from besgate.fronts.rest import openapi
from besgate.fronts.serving import Served, Terms
from besgate.fronts.soap import ports
from besgate.hookspecs import RestOperation
from besgate.model import ConfigError

_OWN = "besgate"


def routes(
    declared: Sequence[tuple[str, object]], terms: Terms, version: str
) -> dict[str, dict[str, Served]]:
    """By path and method: the core's, and those `declared`, each under its plugin's name."""
    plain = [(_OWN, each) for each in rest.OPERATIONS]
    plain += ((plugin, each) for plugin, each in declared if isinstance(each, RestOperation))
    described = openapi.operation([each for _, each in plain], terms.terms, version)
    every = sorted(
        [*plain, (_OWN, described), *ports.routes(declared, _OWN)], key=lambda pair: pair[0] != _OWN
    )
    for (one, first), (other, second) in itertools.combinations(every, 2):
        if _clash(first, second, is_one_plugin=one == other):
            raise ConfigError(
                f"the plugin {other!r} has the path {second.full_path}, which is taken: "
                f"{one!r} has {first.method} {first.full_path}"
            )
    by_path: dict[str, dict[str, Served]] = {}
    for _, operation in every:
        by_path.setdefault(operation.full_path, {})[operation.method] = Served(operation, terms)
    return by_path


def _clash(one: RestOperation, other: RestOperation, is_one_plugin: bool) -> bool:
    """Whether one request could be meant for both. A prefix is its owner's for every method."""
    if is_one_plugin:
        return (one.method, one.full_path) == (other.method, other.full_path)
    for a, b in itertools.zip_longest(one.full_path.split("/"), other.full_path.split("/")):
        if a is None or b is None or (a != b and "{" not in a + b):
            return False
        if "{path}" in (a, b):
            return True
    return one.method == other.method
