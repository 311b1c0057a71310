"""Batch scripts on a real Slurm, beside the same scripts under plain `sbatch`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from besgate import Job
from support import ROOT, eventually, lines, missing, ssh

pytestmark = pytest.mark.slurm

# All that may differ between two submissions of one script.
ITS_OWN = (
    *(
        "JobId",
        "Priority",
        "SubmitLine",
        "SLUID",
        "AllocNode:Sid",
        "Command",
        "WorkDir",
        "StdOut",
        "StdErr",
    ),
    *("SubmitTime", "EligibleTime", "AccrueTime", "StartTime", "EndTime", "RunTime"),
    *("LastSchedEval", "Scheduler"),
)


@pytest.fixture
def service(slurm_service):
    return slurm_service


def sbatch(cluster, script, directory):
    """The job's id, once it has ended."""
    native_id = subprocess.check_output(
        ["sbatch", "--parsable", script],
        env=os.environ | cluster.environment,
        cwd=directory,
        text=True,
    ).strip()
    eventually(lambda: not cluster.run("squeue", "--noheader", f"--jobs={native_id}"))
    return native_id


def both(service, cluster, tmp_path, text):
    """Our ended job, Slurm's id for the plain one, and the directory that each ran in."""
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for directory in (ours, theirs):
        directory.mkdir()
    job = service.client.submit(Job(script=text, script_name="job.sh", submit_directory=str(ours)))
    (tmp_path / "job.sh").write_text(text)
    plain = sbatch(cluster, tmp_path / "job.sh", theirs)
    return service.client.wait(job.id, 60), plain, ours, theirs


def files(directory, **ids):
    """With each id replaced by its name."""

    def general(text):
        for name, number in ids.items():
            text = text.replace(f"<{int(number):06}>", f"<0{name}>").replace(
                f"<{number}>", f"<{name}>"
            )
        return text.replace(str(directory), "DIRECTORY")

    return {general(path.name): general(path.read_text()) for path in directory.iterdir()}


def test_an_ordinary_script_from_a_laptop_gets_what_sbatch_gives_it(cluster):
    script = ROOT / "examples/job.sh"
    with ssh.site(cluster.environment) as site:
        for name in ("ours", "theirs"):
            (site.home / name).mkdir()
        site.connect()
        job_id = site.cli("submit", "--chdir", "ours", script).stdout.strip()
        plain = sbatch(cluster, script, site.home / "theirs")
        ours = json.loads(site.cli("wait", "--json", job_id).stdout)["native_id"]
        printed = "survey has 4 tasks on n[1-2]\n0: n1\n1: n1\n2: n2\n3: n2\n"
        assert site.cli("logs", job_id).stdout == printed
        for name, number in (("ours", ours), ("theirs", plain)):
            expected = {f"survey-{number}.out": printed, f"survey-{number}.err": ""}
            assert files(site.home / name) == expected
    shown, expected = cluster.show(ours), cluster.show(plain)
    granted = expected.get("AllocTRES") or expected["TRES"]  # its name before 23.02
    assert granted.startswith("cpu=12,mem=3000M,node=2")
    differing = {name for name, _ in shown.items() ^ expected.items()}
    assert differing - set(ITS_OWN) == {"StdIn"}  # which has the tag


def test_file_names_and_variables_are_as_under_sbatch(service, cluster, tmp_path):
    text = """#!/bin/bash
#SBATCH -o '%x <%j> <%6j> <%J> <%A> %a %u %N %n %2t %s 100%% $HOME'
#SBATCH -e 'no\\\\%jpat\\'tern'   # a comment
#SBATCH --export=ALL,COLOUR=green
echo "<$SLURM_JOB_ID> $SLURM_JOB_NAME $SLURM_SUBMIT_DIR $PWD $COLOUR"
echo trouble >&2
"""
    job, plain, ours, theirs = both(service, cluster, tmp_path, text)
    assert files(ours, ID=job.native_id) == files(theirs, ID=plain)
    assert len(files(ours)) == 2
    assert service.client.output(job.id, "stderr") == b"trouble\n"


def test_an_array_is_as_under_sbatch(service, cluster, tmp_path):
    text = """#!/bin/bash
#SBATCH --array=0-10:5 --output=<%A>_%3a
echo "<$SLURM_ARRAY_JOB_ID>" $SLURM_ARRAY_TASK_{ID,COUNT,MIN,MAX,STEP} >&2
"""
    job, plain, ours, theirs = both(service, cluster, tmp_path, text)
    array = service.client.get(job.id + 1).native_id.partition("_")[0]
    assert files(ours, ID=array) == files(theirs, ID=plain)
    assert len(files(ours)) == 3
    assert all("_" in service.client.get(member).native_id for member in job.member_ids)


def test_modules_an_environment_and_srun(service, tmp_path):
    if not Path("/etc/profile.d/modules.sh").exists():
        missing("Environment Modules")
    (modules := tmp_path / "modules").mkdir()
    (modules / "solver").write_text("#%Module\nsetenv SOLVER 4.2\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    text = f"""#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2
set -e
module use {modules}
module load solver
source env/bin/activate
srun python -c 'import os, sys; e = os.environ
print(e["SLURM_PROCID"], e["SLURMD_NODENAME"], e["SOLVER"], sys.prefix)'
"""
    job = service.run(Job(script=text, submit_directory=str(tmp_path)))
    assert sorted(lines(tmp_path / f"slurm-{job.native_id}.out")) == [
        f"{rank} n{rank // 2 + 1} 4.2 {tmp_path}/env" for rank in range(4)
    ]


def test_a_warned_script_requeues_itself_in_slurm_and_goes_on(service, cluster, tmp_path):
    text = """#!/bin/bash
#SBATCH --requeue --time=10 --output=log-%j --open-mode=append
[[ ! -e checkpoint ]] || exec echo resumed
trap 'echo warned; touch checkpoint; scontrol requeue $SLURM_JOB_ID' USR1
while :; do sleep 0.1; done 2>/dev/null
"""
    job = Job(script=text, submit_directory=str(tmp_path), clean_environment=True, warning_time=597)
    job = service.reach(service.client.submit(job).id, "Executing")
    eventually(lambda: cluster.show(job.native_id)["JobState"] == "PENDING")
    cluster.run("scontrol", "update", f"JobId={job.native_id}", "StartTime=now+3")
    assert service.client.wait(job.id, 60).outcome == "succeeded"
    warned, said, resumed = lines(tmp_path / f"log-{job.native_id}")
    assert (warned, "DUE TO JOB REQUEUE" in said, resumed) == ("warned", True, "resumed")
