"""A wrong setting stops the start, and says where it is."""

import re

import pytest

from besgate.config import Config
from besgate.model import ConfigError
from besgate.service.submit.admission import Admission


def launcher(**changes):
    return {"launchers": [{"variations": ["MPI"], "command": ["mpiexec"]} | changes]}


def sandbox(**changes):
    return {"sandboxes": [{"identities": ["*"], "command": ["/sandbox"]} | changes]}


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (launcher(command=[]), "launchers[0]: command must start with"),
        (launcher(command=["mpiexec", "{np}"]), "placeholder {np}; it takes {processes}"),
        (launcher(command=["mpiexec", "{nodes}"]), "placeholder {nodes}"),
        (launcher(variations=["Open MPI"]), "neither a name nor a URI"),
        (launcher(backends=["locl"]), "no backend 'locl'"),
        ({"containers": {"command": ["run"]}}, "needs the placeholder {image}"),
        ({"containers": {"command": ["run", "-{gpu_options}", "{image}"]}}, "a word by itself"),
        (sandbox(identities=[]), "identities is empty"),
        (sandbox(identities=["{user} via gateway"]), "not {user}"),
        (sandbox(command=["bwrap"]), "absolute path"),
        (sandbox(schemes=["file"]), "the scheme file"),
    ],
)
def test_wrong_settings(table, problem):
    config = Config(plugins={"launch": table})
    with pytest.raises(ConfigError, match=rf"plugins\.launch\..*{re.escape(problem)}"):
        Admission(config, config.open_hooks(), lambda _: None)
