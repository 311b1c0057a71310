"""`besgate plugins`: what each installed distribution provides."""

from importlib.metadata import EntryPoint, entry_points

from attrs import frozen

from besgate.backend import drivers
from besgate.registry import Hooks


@frozen(order=True)
class Provision:
    distribution: str
    version: str
    kind: str
    name: str


def provisions(hooks: Hooks) -> list[Provision]:
    provided = [_provision(*each) for each in hooks.provided()]
    for entry in entry_points(group=drivers.GROUP):
        drivers.load_driver(entry.name)
        provided.append(_provision(entry, "backend driver", entry.name))
    busy = {each.distribution for each in provided}
    others = (_provision(e, "nothing, as it is configured", e.name) for e in hooks.entries)
    return sorted([*provided, *(each for each in others if each.distribution not in busy)])


def _provision(entry: EntryPoint, kind: str, name: str) -> Provision:
    origin = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
    return Provision(*origin, kind, name)
