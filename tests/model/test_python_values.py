"""A job as people write it in Python."""

import os
from datetime import timedelta
from pathlib import Path

import pytest

from besgate import Change, Client, Job, Limits, Resources
from besgate.model import ConfigError, InvalidRequest


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (Resources(wall_time="5m", memory="1K"), Resources(wall_time=300, memory=1024)),
        (Resources(wall_time=timedelta(hours=1)), Resources(wall_time=3600)),
        (Job("a", warning_time="1m"), Job("a", warning_time=60)),
        (Job("a", resources={"wall_time": "5m"}), Job("a", resources=Resources(wall_time=300))),
        (Job("a", limits={"cpu_time": 1}), Job("a", limits=Limits(cpu_time="1s"))),
        (Change(resources={"queue": "q"}), Change(resources=Resources(queue="q"))),
        (Job("a", after_success=3), Job("a", after_success=[3])),
    ],
)
def test_the_obvious_spelling_works(written, meant):
    assert written == meant


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Resources(wall_time="soon"), "wall_time: 'soon' is not a time; write it as"),
        (lambda: Resources(memory="4"), "memory: .* with a unit"),
        (lambda: Job("a", resources={"walltime": 1}), "resources: .* did you mean 'wall_time'"),
        (lambda: Job("a", resources=4), "resources must be a Resources or a dict"),
        (lambda: Job("a", after_any="12"), "after_any must be a whole number .* not '12'"),
        (lambda: Job(script="job.sh"), r"script is .* Path\('job.sh'\).read_text\(\)"),
        (lambda: Job(script=Path("job")), r"script is .* Path\('job'\).read_text\(\)"),
    ],
)
def test_a_mistake_names_the_field_and_the_fix(make, message):
    with pytest.raises(InvalidRequest, match=message):
        make()


def test_the_tls_key_has_a_name_of_its_own(monkeypatch):
    given = {"URL": "https://127.0.0.1:1", "CERTIFICATE": "c.pem", "CERTIFICATE_KEY": "k.pem"}
    monkeypatch.setattr(os, "environ", {f"BESGATE_{name}": text for name, text in given.items()})
    for client, key in ((Client(), "k.pem"), (Client(certificate_key="own.pem"), "own.pem")):
        with pytest.raises(ConfigError, match=f"certificate c.pem with the key in {key}"):
            client.info()
