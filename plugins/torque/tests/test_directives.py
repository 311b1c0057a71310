"""How `#PBS` lines are read, and what `qsub` then gets."""

from functools import partial

import pytest

from besgate import Resources
from besgate.model import UnsupportedFeature
from support import stand_in
from support.dialects import arguments, read, script, written

qsub = partial(script, "#PBS")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-q long -A lab -r y", "-q long -A lab -r y -l nodes=1:ppn=1"),
        (
            "-l nodes=2:ppn=4:gpus=1:ib,mem=8gb,walltime=2:00:00:00",
            "-r n -l nodes=2:ppn=4:gpus=1:ib -l walltime=172800 -l mem=8192mb",
        ),
        (
            "-l nodes=2:ppn=2,pmem=1gb,file=1gb",
            "-r n -l nodes=2:ppn=2 -l mem=4096mb -l file=1024mb",
        ),
        ("-l procs=6 -p -3", "-r n -l nodes=1:ppn=6 -p -3"),
    ],
    ids=str,
)
def test_what_needs_no_native_option(line, expected):
    assert arguments(qsub(line), "torque", shared=True, from_fields=True) == expected


@pytest.mark.parametrize(
    "line",
    [
        *("-l nodes=2", "-l procs=6", "-l mppwidth=48", "-l nodes=2:ppn=2 -l pmem=1gb"),
        *("-l nodes=1:ppn=2+2:ppn=4", "-l nodes=1:mics=1 -l mem=1gb", "-L tasks=2:lprocs=4"),
    ],
)
def test_qsub_gets_these_as_they_are_written(line):
    assert arguments(qsub(line), "torque") == f"-r n {line}"


def test_what_is_not_for_a_shared_account():
    job = qsub("-n -m ae -l mem=2gb,pmem=1kb,vmem=3gb")
    assert arguments(job, "torque", from_fields=True).endswith(
        "-l mem=2048mb -n -m ae -l vmem=3gb -l pmem=1024b"
    )
    with pytest.raises(UnsupportedFeature, match="'n' are not among the native options"):
        arguments(job, "torque", shared=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-l nodes=1:ppn=many", "not a whole number"),
        ("-l prologue=p.sh", "outside the job script"),
        ("-t 5-1", "empty"),
        ("-D /jail", "'D' would hide"),
    ],
    ids=str,
)
def test_refusals(line, cause):
    with pytest.raises(UnsupportedFeature, match=cause):
        arguments(qsub(line), "torque", allow_native=["*"])


def test_on_another_scheduler():
    job = read(qsub("-l nodes=1:ppn=2,pmem=1kb"), "local").job
    assert (job.resources, job.native) == (Resources(nodes=1, tasks=2, memory_per_cpu=1024), {})
    with pytest.raises(UnsupportedFeature, match=r"'nodes\.ib' is for torque"):
        arguments(qsub("-n -l nodes=1:ib"), "local")


def test_each_of_the_two_schedulers_runs_the_others_scripts():
    for_pro, for_torque = qsub("-l select=2:ncpus=4,place=scatter"), qsub("-l nodes=1:gpus=2")
    assert arguments(for_pro, "torque") == "-r n -l nodes=2:ppn=4"
    assert arguments(for_torque, "pbspro").endswith(":ngpus=2")
    assert read(for_torque, "pbspro").notices == ("the #PBS lines were read as for torque",)


def test_an_array_on_the_stand_in(tmp_path_factory, tmp_path):
    (tmp_path / "logs").mkdir()
    body = "echo $PBS_JOBNAME $PBS_ARRAYID $PBS_O_WORKDIR"
    job = qsub("-N run -t 0,7 -j oe -o logs", body=body, submit_directory=str(tmp_path))
    with stand_in.serving("torque", tmp_path_factory) as service:
        number = service.run(job).id
    assert written(tmp_path) == {
        f"logs/run.o{number}-{index}": f"run-{index} {index} {tmp_path}\n" for index in (0, 7)
    }


def test_a_portable_script_runs_on_another_backend(service, tmp_path):
    (tmp_path / "work").mkdir()
    lines = ("-N far -d work -o $PBS_JOBNAME.${PBS_JOBID}", "-l nodes=1:ppn=2 -F \"a 'b c'\"")
    body = 'echo $PWD $PBS_O_WORKDIR $PBS_NP "$2"'
    job = service.run(qsub(*lines, body=body, submit_directory=str(tmp_path)))
    assert written(tmp_path) == {
        f"far.{job.native_id}": f"{tmp_path}/work {tmp_path} 2 b c\n",
        f"far.e{job.native_id}": "",
    }


def test_a_later_request_for_nodes_replaces_all_of_an_earlier_one():
    job = qsub("-l nodes=2:ppn=2:gpus=1:ib", "-l nodes=1")
    assert arguments(job, "torque") == "-r n -l nodes=1"
    assert arguments(job, "torque", from_fields=True) == "-r n -l nodes=1:ppn=1"
