"""The JSDL filter's choices. `test_pool` shows what a real HTCondor makes of them."""

import pytest

from besgate.backend import open_driver
from besgate.model import UnsupportedFeature
from support.filters import options


def test_requirements():
    chosen = options("condor", rerunnable=True, constraint='Site == "a)"', architecture="x86_64")
    assert chosen["requirements"] == '(Site == "a)") && stringListMember(TARGET.Machine, "n1,n2")'


def test_only_a_rerunnable_job_may_start_again():
    assert "NumJobStarts" in options("condor")["periodic_remove"]
    assert "NumJobStarts" not in options("condor", rerunnable=True)["periodic_remove"]


@pytest.mark.parametrize(
    "wanted",
    [
        *({"queue": "long"}, {"qos": "high"}, {"nodes": 2}, {"project": "$ENV(HOME)"}),
        *({"constraint": text} for text in ("$$(x)", "true) || (true", "true\\")),
        *({"native": {name: "x"}} for name in ("executable", "+besgatetag", "request_cpus")),
        *({"native": {name: "1"}} for name in ("+RequestCpus", "+periodicRemove", "+Cmd")),
        {"native": {"description": "x\nqueue 3"}},
        {"native": {"priority": "$ENV(HOME)"}},
        *({"licences": {"unknown": 1}}, {"native": {"+ConcurrencyLimits": '""'}}),
    ],
    ids=str,
)
def test_refusals_name_the_field(wanted):
    with pytest.raises(UnsupportedFeature) as refusal:
        options("condor", **wanted)
    assert refusal.value.names == tuple(wanted)


@pytest.mark.parametrize("uid", [0, 1000])
def test_root_is_told_that_its_jobs_would_not_run(monkeypatch, uid):
    monkeypatch.setattr("os.getuid", lambda: uid)
    said = " ".join(open_driver("condor", {}).diagnose())
    assert ("runs no job as root" in said) == (uid == 0)
