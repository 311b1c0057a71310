"""How `#BSUB` lines are read, and what `bsub` then gets."""

from functools import partial

import pytest

from besgate import Job, Resources
from besgate.model import UnsupportedFeature
from support import stand_in
from support.dialects import arguments, read, script, written

GIB = 2**30
SITE = {"unit_for_limits": "GB", "max_user_priority": 100, "licences": ["matlab"]}
bsub = partial(script, "#BSUB")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-q long -P lab -r -W 1:30 -sp 17 -x # -N", "-q long -P lab -r -W 90 -sp 17 -n 1 -x"),
        (
            '-n4 -M 8 -R "span[hosts=1] rusage[mem=8]"',
            "-rn -n 4 -M 8192MB -R span[hosts=1] -R rusage[mem=8192MB]",
        ),
        (
            "-n 8 -R span[ptile=4] -R 'rusage[mem=512MB, tmp=1:matlab=2]' -gpu num=2:gmodel=A100",
            "-rn -n 8 -M 1024MB -gpu num=2:gmodel=A100 -R span[ptile=4] "
            "-R rusage[mem=512MB:tmp=1024MB:matlab=2]",
        ),
        ("-n 8 -R rusage[mem=1]", "-rn -n 8 -M 1024MB -R rusage[mem=1024MB]"),
        ("-n 8 -R span[block=2] -sp 99", "-rn -sp 99 -n 8 -R span[block=2]"),
        ("-R 'a || b' -R select[mem>4]", "-rn -n 1 -R select[(a || b) && (mem>4)]"),
    ],
    ids=str,
)
def test_what_needs_no_native_option(line, expected):
    assert arguments(bsub(line), "lsf", shared=True, from_fields=True, **SITE) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-B -N -u a@b.c -m 'n1 n2'", "-rn -n 1 -B -N -u a@b.c -m n1 n2"),
        ("-n 4,10 -R span[ptile=4]", "-rn -n 4,10 -R span[ptile=4]"),
        ("-M 5 -R rusage[mem=4:bb=1]", "-rn -n 1 -M 5120MB -R rusage[mem=4096MB:bb=1]"),
        ("-gpu num=1:mps=yes", "-rn -n 1 -gpu num=1:mps=yes"),
        ("-M 4GB!", "-rn -n 1 -M 4096MB! -R rusage[mem=4096MB]"),
        (
            "-R 'rusage[mem=2, lic=1:duration=2]'",
            "-rn -n 1 -M 2048MB -R rusage[mem=2048MB,lic=1:duration=2]",
        ),
        ("-gpu num=1/task", "-rn -n 1 -gpu num=1/task"),
    ],
    ids=str,
)
def test_what_is_not_for_a_shared_account(line, expected):
    assert arguments(bsub(line), "lsf", from_fields=True, **SITE) == expected
    with pytest.raises(UnsupportedFeature, match="not among the native options"):
        arguments(bsub(line), "lsf", shared=True, **SITE)


@pytest.mark.parametrize(
    "line",
    [
        *("-nnodes 2 -alloc_flags gpumps", "-R rusage[mem=4GB/host]", "-M 4GB!", "-M 8"),
        *("-R rusage[mem=8]", "-R 'rusage[mem=20, lic=1:duration=2]'", "-R 'rusage[a=1||b=1]'"),
        *("-n 8 -gpu num=2", "-n 1 -R span[hosts=1]", "-R '2*{span[hosts=1]} + 4*{select[a]}'"),
        *("-q 'a b' -W 1:00/hostA", "-newer_flag -newer_option x -R affinity[core(1)]"),
    ],
)
def test_bsub_gets_these_as_they_are_written(line):
    given = arguments(bsub(line), "lsf").split()
    assert sorted(given) == sorted(["-rn", *line.replace("'", "").split()])


def test_a_flag_leaves_the_rest_of_the_request_as_it_is_written():
    job = bsub("-n 2 -R rusage[mem=8]", resources=Resources(tasks=4))
    assert arguments(job, "lsf") == "-rn -n 4 -R rusage[mem=8]"


@pytest.mark.parametrize("text", ["n=99", "R.rusage=lic=5", "x=", "gpu=num=1/task"])
def test_kept_words_cannot_ask_for_more_than_the_fields(text):
    job = Job("true", resources=Resources(tasks=1), native={"lsf": {"as_written": text}})
    assert arguments(job, "lsf", allow_native=[]) in ("-rn", "-rn -n 1")


@pytest.mark.parametrize(
    "native", [{"rusage.mem": "9"}, {"rusage.matlab": "9"}, {"gpu.mode": "shared:num=9"}], ids=str
)
def test_a_native_option_cannot_reserve_what_has_a_field(native):
    with pytest.raises(UnsupportedFeature, match=min(native)):
        arguments(bsub(native={"lsf": native}), "lsf", allow_native=["*"], **SITE)


def test_memory_is_read_as_the_site_counts_it():
    job = bsub("-n 4 -R rusage[mem=1024]")
    assert read(job, "lsf", reserve_per_task=True).job.resources.memory_per_cpu == GIB
    elsewhere = read(job, "local")
    assert elsewhere.job.resources == Resources(tasks=4, memory=GIB)
    assert ("for MB" in elsewhere.notices[0], "each host" in elsewhere.notices[1]) == (True, True)


def test_a_flag_overrides_the_limit_too():
    job = bsub("-M 5 -R rusage[mem=4]", resources=Resources(memory=GIB))
    assert arguments(job, "lsf", **SITE) == "-rn -M 1024MB -R rusage[mem=1024MB]"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-W 1:00:00", "not a time in minutes"),
        ("-n 8,4", "from 8 up"),
        ("-M lots", "not a size"),
        ("-R 'span[hosts=1'", "not a simple requirement"),
        ("-R 'rusage[a]'", "NAME=AMOUNT"),
        ("-E date", "outside the job script"),
        ("-K", "would block bsub"),
        ("-cwd /scratch/%J", "before the job starts"),
        ("-J a[1-", "not a list of indices"),
        ("-q", "needs a value"),
        ("-Is", "'Is' would block bsub"),
    ],
    ids=str,
)
def test_refusals(line, cause):
    with pytest.raises(UnsupportedFeature, match=cause):
        arguments(bsub(line), "lsf", allow_native=["*"])


def test_an_array_on_the_stand_in(tmp_path_factory, tmp_path):
    body = "echo $LSB_JOBNAME $LSB_JOBINDEX/$LSB_JOBINDEX_END $LS_SUBCWD >&2"
    job = bsub('-J "run[4-9:5]" -o %J.%I', body=body, submit_directory=str(tmp_path))
    with stand_in.serving("lsf", tmp_path_factory) as service:
        number = service.run(job).id
    assert written(tmp_path) == {f"{number}.{i}": f"run[{i}] {i}/9 {tmp_path}\n" for i in (4, 9)}


@pytest.mark.parametrize(("options", "kept"), [("-o out -e .", "old\n"), ("-oo out -eo .", "")])
def test_a_portable_script_runs_on_another_backend(service, tmp_path, options, kept):
    (tmp_path / "out").write_text("old\n")
    body = "echo $LSB_JOBID $LSB_JOBINDEX $LSB_DJOB_NUMPROC $A"
    lines = (options, "-n 2 -W 5 -R span[hosts=1] -env 'all, A=b'")
    job = service.run(bsub(*lines, body=body, submit_directory=str(tmp_path)))
    assert written(tmp_path) == {
        "out": f"{kept}{job.native_id} 0 2 b\n",
        f"{job.native_id}.err": "",
    }


def test_a_tilde_in_a_files_name_is_the_home_directory():
    assert read(bsub("-i ~/in"), "lsf").job.stdin == "${HOME}/in"
