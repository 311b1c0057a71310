"""How `#$` lines are read. `test_scripts` holds that against the real `qsub`."""

from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import pytest

from besgate import Resources
from besgate.backend import Handle, Submission
from besgate.model import UnsupportedFeature
from support.dialects import arguments, read, script, written

GIB = 2**30
SITE = {
    "mpi_environment": "mpi",
    "fixed_environments": {"mpi4": 4},
    "gpus": {"name": "gpu", "per": "host"},
    "gpu_type": "model",
    "licences": {"solver": {"name": "seats"}},
}
qsub = partial(script, "#$")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-pe smp 4 -l h_vmem=2G,h_rt=1::30", "-r n -l h_rt=3630 -l h_vmem=2048M -pe smp 4"),
        ("-pe mpi 20 -l h_vmem=1g", "-r n -l h_vmem=954M -pe mpi 20"),
        ("-pe mpi4 8 -l gpu=2,model=a100", "-r n -l model=a100 -l gpu=2 -pe mpi4 8"),
        ("-pe smp 2 -l seats=3,excl", "-r n -l exclusive=true -l seats=3 -pe smp 2"),
        ("-q a@n1 -q b -A x -r yes -p -5 # -P y", "-q a@n1,b -A x -r y -p -5"),
    ],
    ids=str,
)
def test_what_needs_no_native_option(line, expected):
    assert arguments(qsub(line), "sge", **SITE) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-pe orte 4-8", "-r n -pe orte 4-8"),
        ("-pe mpi4 4", "-r n -pe mpi4 4"),
        ("-pe mpi 6 -l gpu=1", "-r n -l gpu=1 -pe mpi 6"),
        ("-pe smp 4-", "-r n -pe smp 4-"),
        ("-l rt_G.small=1 -jc big -verbose -b y", "-r n -l rt_G.small=1 -jc big -verbose"),
        ("-l h_rt=5 -clear -q a", "-clear -q a -r n"),
        ("-hold_jid 7,a.sh -hold_jid 2nd*", "-r n -hold_jid 7,a.sh,2nd*,a_sh.bg*,job_2nd*.bg*"),
        ("-m b -m e -M a@b.c -P lab -R y", "-r n -m be -M a@b.c -P lab -R y"),
        ("-l mem_free=1G,ib,h_rt=INFINITY", "-r n -l mem_free=1G -l ib=true -l h_rt=INFINITY"),
        ("-soft -l ssd -q fast -hard -l ib", "-r n -l ib=true -soft -l ssd=true -q fast -hard"),
    ],
    ids=str,
)
def test_what_is_not_for_a_shared_account(line, expected):
    assert arguments(qsub(line), "sge", **SITE) == expected
    with pytest.raises(UnsupportedFeature, match="not among the native options"):
        arguments(qsub(line), "sge", shared=True, **SITE)


def test_what_is_harmless():
    job = qsub("-pe smp 1 -m e -M a@b.c")
    assert arguments(job, "sge", shared=True) == "-r n -m e -M a@b.c -pe smp 1"


@pytest.mark.parametrize("name", ["step1", "2 b.sh", "x" * 50])
def test_a_hold_on_a_name_covers_the_name_that_such_a_job_gets(name):
    handle = Handle(tag="bg0123", native_id=None, account="a", directory=Path())
    label = Submission(
        handle=handle, script=Path(), job_name=name, options={}, environment={}
    ).label
    pattern = arguments(qsub(f"-hold_jid '{name}'"), "sge").rpartition(",")[2]
    assert fnmatchcase(label, pattern)


def test_a_sites_own_names_and_counts():
    site = {"memory": {"name": "mem_free", "per": "job"}, "projects": True}
    job = read(qsub("-pe smp 4 -l mem_free=8G,h_vmem=3G -P lab"), "sge", **site).job
    assert job.resources == Resources(cpus_per_task=4, memory=8 * GIB, project="lab")
    assert job.native == {"sge": {"l.h_vmem": "3G"}}


def test_flags_override_directives():
    job = qsub("-pe orte 4-8 -l h_rt=60", resources=Resources(tasks=16, wall_time=90))
    assert arguments(job, "sge", allow_native=["pe"]) == "-r n -l h_rt=90 -pe orte 16"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-l h_rt=1:30", "not a time"),
        ("-l h_vmem=lots", "not a size"),
        ("-pe smp", "needs two values"),
        ("-pe smp 4-2", "empty"),
        ("-j maybe", "neither y nor n"),
        ("-o n1:/tmp/out", "some hosts only"),
        ("-wd /scratch/$USER", "before the job starts"),
        ("-jsv check.sh", "'jsv' would run a program"),
        ("-@ options", "from a file"),
        ("-w v", "submits no job"),
        ("-sync y", "'sync' would block qsub"),
        ("cwd", "not an option"),
        ("-N " + "x" * 20_000, "over 16,384 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals(line, cause):
    with pytest.raises(UnsupportedFeature, match=cause):
        arguments(qsub(line), "sge", allow_native=["*"])


def test_guesses_on_another_scheduler_come_with_notices():
    lines = ("-pe orte 4 -l h_vmem=2G,mem_free=1G -P lab", "-o $SGE_TASK_ID.log")
    reading = read(qsub(*lines, body="cat $PE_HOSTFILE"), "local")
    assert reading.job.resources == Resources(tasks=4, memory_per_cpu=2 * GIB, project="lab")
    causes = ("any nodes", "mem_free is covered", "each slot", "$SGE_TASK_ID stays", "PE_HOSTFILE")
    assert all(cause in notice for cause, notice in zip(causes, reading.notices, strict=True))


@pytest.mark.parametrize(
    ("line", "body", "cause"),
    [
        ("-v EDITOR", "true", "no shell's $EDITOR"),
        ("-S /bin/bash", "true", "-S replaces"),
        ("-N 2nd", "true", "-hold_jid cannot use it"),
        ("-cwd", "qresub $JOB_ID", "use qsub $JOB_SCRIPT"),
        ("-cwd", "qstat -j $JOB_ID | grep script_file", "use $JOB_SCRIPT"),
        ("-t 0-3", "echo $JOB_ID", "is no job's id"),
        ("-S /usr/bin/sh -t 1-3", "script_file=$JOB_ID; qrsh -V -inherit n1 $script_file", ""),
    ],
    ids=str,
)
def test_what_differs_from_qsub_comes_with_a_notice(line, body, cause):
    notices = read(qsub(line, body=body), "sge").notices
    assert [cause in notice for notice in notices] == ([True] if cause else [])


def test_a_directory_at_home():
    job = read(qsub("-wd $HOME/runs", submit_directory="/data"), "sge").job
    assert (job.working_directory, job.relative_to) == ("runs", {"working_directory": "HOME"})


def test_a_portable_script_runs_on_another_backend(service, tmp_path):
    body = "echo $JOB_NAME $JOB_ID $SGE_TASK_ID/$SGE_TASK_LAST $NSLOTS $SGE_O_WORKDIR $A >&2"
    lines = ("-N far -cwd -j y -S /bin/bash -v A=b", "-pe smp 2 -l h_rt=60 -t 2-7:4 -tc 1")
    job = service.run(qsub(*lines, body=body, submit_directory=str(tmp_path)))
    assert written(tmp_path) == {
        f"far.o{job.id}.{index}": f"far {job.id} {index}/7 2 {tmp_path} b\n" for index in (2, 6)
    }


def test_a_flag_overrides_an_endless_time():
    job = qsub("-l h_rt=infinity", resources=Resources(wall_time=60))
    assert arguments(job, "sge") == "-r n -l h_rt=60"
