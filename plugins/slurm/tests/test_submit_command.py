"""`besgate submit` passes on Slurm's answer, and does not wait for one that is not coming."""

import json
import time

import pytest

from besgate import Job
from support.fixtures import SLURM
from support.slurm import Wrappers

pytestmark = pytest.mark.slurm

WORDS = "Invalid partition name"


@pytest.mark.parametrize(
    "flags", [[], ["--sweep", "i=1..3"], ["--sweep", "i=1..40"], ["--in", "/etc/passwd"]]
)
def test_a_refusal_takes_the_place_of_the_id(slurm_service, flags):
    refused = slurm_service.cli("submit", "--queue", "absent", *flags, "--", "true")
    assert (refused.returncode, refused.stdout, refused.stderr.count(WORDS)) == (1, "", 1)


def test_each_of_several_files_gets_its_answer(slurm_service, tmp_path):
    (good := tmp_path / "good.sh").write_text("#!/bin/sh\n")
    (bad := tmp_path / "bad.sh").write_text("#!/bin/sh\n#SBATCH -p absent\n")
    submitted = slurm_service.cli("submit", bad, good)
    first, second = submitted.stdout.split()
    assert (submitted.returncode, first) == (1, "-")
    assert slurm_service.client.get(int(second)).native_id
    assert ("file 1: " in submitted.stderr, submitted.stderr.count(WORDS)) == (True, 1)
    results = json.loads(slurm_service.cli("submit", "--json", bad, good).stdout)
    assert (WORDS in results[0]["error"]["detail"], results[1]["error"]) == (True, None)


def test_no_answer_is_awaited_for_a_job_that_waits_in_besgate(start_service, cluster, tmp_path):
    commands = Wrappers(tmp_path / "commands")
    table = SLURM | {"slots": 1, "commands": commands.directory}
    client = start_service({"backends.slurm": table}, cluster.environment).client

    def answered(job):
        began = time.monotonic()
        (seen,) = client.submissions(client.submit(job).id, wait=30)
        assert time.monotonic() - began < 20
        return seen

    assert not answered(Job("true", hold=True)).native_id
    first, second = answered(Job("sleep", ["60"])), answered(Job("true"))
    assert (bool(first.native_id), second.native_id) == (True, None)  # there is one slot
    for job in (second, first):
        client.wait(client.cancel(job.id).id, 60)
    commands.wrap(
        "sbatch", "echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1"
    )
    assert not answered(Job("true")).native_id
