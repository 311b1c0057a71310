"""The headers of real batch scripts are accepted, and their schedulers get the same requests."""

import json
from functools import cache

import pytest

from besgate import Job
from besgate.config import load_config
from besgate.hookspecs import Identity
from besgate.jsdl import Reading
from besgate.model import BesgateError, Role
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.service.submit import sweeps
from besgate.service.submit.admission import Admission
from support import shared
from support.requests import directives, request

ANN = Caller(
    name="unix:ann",
    role=Role.USER,
    identity=Identity("unix:ann", account="ann"),
    accounts={"ann": Login("ann", "/home/ann", "/bin/bash", "ann")},
)
SERVICES = [{"for_oneself": True}, {"service_user": "besgate"}]
"""One with no configuration, and a site with the default settings."""
# What a header has, and what its refusal must say.
REFUSED = {
    "#SBATCH hetjob": "hetjob makes several jobs",
    "#$ -jsv ": "'jsv' would run a program",
}
SLIPS = {
    "#SBATCH --parition": "did you mean --partition",
    "#SBATCH \N{EM DASH}mail-type": "is not an option of sbatch",
}


@cache
def headers():
    return [json.loads(line) for line in shared("scripts/headers.jsonl").read_text().splitlines()]


def submitted(admission, header):
    """Of an array, the first member."""
    job, _ = admission.rewrite(Reading(Job(script=header, submit_directory="/home/ann")))
    if job.sweep:
        job, _ = admission.rewrite(next(sweeps.members(job, ())))
    return admission.admit(job, ANN.submitter, ANN.login)[0]


def check_headers(driver, where):
    config = load_config(driver=driver, **where)
    admission = Admission(config, config.open_hooks(), lambda _: None)
    backend = config.open_backend(driver)
    own = [each["header"] for each in headers() if each["driver"] == driver]
    assert own
    for header in own:
        if causes := [cause for text, cause in (REFUSED | SLIPS).items() if text in header]:
            with pytest.raises(BesgateError, match="|".join(causes)):
                submitted(admission, header)
            continue
        admitted = submitted(admission, header)
        words = list(backend.arguments(admitted.translation.options))
        if admitted.job.warning_time:  # the job script sends it
            words.append(f"--signal=B:{admitted.job.warning_signal}@{admitted.job.warning_time}")
        ours, theirs = request(driver, words), request(driver, directives(driver, header))
        assert ours == theirs, f"{header}asks for {theirs}, and not {ours}"
