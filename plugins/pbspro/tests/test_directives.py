"""How `#PBS` lines are read, and what `qsub` then gets."""

from functools import partial

import pytest

from besgate import Resources
from besgate.model import UnsupportedFeature
from support import stand_in
from support.dialects import arguments, read, script, written

qsub = partial(script, "#PBS")


@pytest.mark.parametrize(
    ("line", "select", "rest"),
    [
        ("-l ncpus=4,mem=1gb", "1:ncpus=4:mpiprocs=1:ompthreads=4:mem=1024mb", ""),
        (
            "-l select=2:ncpus=8:mpiprocs=4:mem=2GB:ngpus=1:ib=true -l place=scatter:excl",
            "2:ncpus=8:mpiprocs=4:ompthreads=2:mem=2048mb:ngpus=1:ib=true",
            " -l place=scatter:excl",
        ),
        (
            "-lselect=2:ncpus=2:mem=128mw+ncpus=2:mem=128mw,walltime=1:30 -p 7  # it's a comment",
            "3:ncpus=2:mpiprocs=1:ompthreads=2:mem=1024mb",
            " -l place=free -l walltime=90 -p 7",
        ),
        ("-l select=2:ncpus=2,place=pack", "1:ncpus=4:mpiprocs=2:ompthreads=2", ""),
        (
            "-l nodes=2:ppn=4:ib#excl,mem=4gb",
            "2:ncpus=4:mpiprocs=4:ompthreads=1:mem=2048mb:ib=True",
            " -l place=scatter:excl",
        ),
        ("-l nodes=n1:ppn=2:cpp=3", "1:ncpus=6:mpiprocs=2:ompthreads=3:host=n1", ""),
    ],
    ids=str,
)
def test_chunks(line, select, rest):
    assert arguments(qsub(line), "pbspro", from_fields=True) == f"-r n -l select={select}{rest}"


@pytest.mark.parametrize(
    "line",
    [
        *("-l select=16", "-l wd -l ncpus=4 -l mem=1gb", "-l select=1:ncpus=2+2:ncpus=4"),
        *("-l select=4:ncpus=8:mpiprocs=8", "-l select=1:cluster=^old -l place=free:shared"),
        *("-W depend=afterok:1,afterany:2", "-W sandbox=PRIVATE -R oe", "-l nodes=2:ppn=4"),
    ],
)
def test_qsub_gets_these_as_they_are_written(line):
    assert arguments(qsub(line), "pbspro") == f"-r n {line}"


def test_dependencies_add_up():
    job = qsub("-W depend=afterok:1", "-W depend=afterany:2,umask=22")
    assert arguments(job, "pbspro") == "-r n -W depend=afterok:1,afterany:2 -W umask=22"


def test_a_flag_replaces_the_words_of_the_script():
    job = qsub("-l select=16", resources=Resources(tasks=2))
    assert "select=2:ncpus=1:" in arguments(job, "pbspro")
    with pytest.raises(UnsupportedFeature, match="chunks already"):
        arguments(qsub("-l select=1+2:ncpus=4", resources=Resources(tasks=2)), "pbspro")


def test_what_the_site_names():
    site = {"disk": "scratch", "gpu_type": "model", "licences": ["matlab"], "projects": True}
    job = qsub("-q long -P lab -r y", "-l select=1:ngpus=2:model=a100:scratch=1gb,matlab=3")
    assert arguments(job, "pbspro", from_fields=True, **site) == (
        "-q long -P lab -r y -l select=1:ncpus=1:mpiprocs=1:ompthreads=1:ngpus=2:scratch=1024mb"
        ":model=a100 -l matlab=3"
    )


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("-m abe -M a@b.c -W umask=22,group_list=g", "-M a@b.c -W umask=22 -W group_list=g"),
        ("-l select=2,place=vscatter:excl:group=rack", "-l place=vscatter:group=rack:excl"),
        ("-l select=1+2:ncpus=4", "-r n -l select=1+2:ncpus=4"),
    ],
    ids=str,
)
def test_what_is_not_for_a_shared_account(line, ending):
    assert arguments(qsub(line), "pbspro", from_fields=True).endswith(ending)
    with pytest.raises(UnsupportedFeature, match="not among the native options"):
        arguments(qsub(line), "pbspro", shared=True)


def test_what_is_harmless():
    job = qsub("-m e -l select=1:ncpus=36:mpiprocs=8")
    assert arguments(job, "pbspro", shared=True, from_fields=True).endswith(
        "select=1:ncpus=36:mpiprocs=8:ompthreads=36 -m e"
    )


def test_counted_chunks_of_several_ranks_stay_free_only_where_the_site_allows():
    job = qsub("-l select=4:ncpus=8:mpiprocs=8:ompthreads=2")
    assert arguments(job, "pbspro", allow_native=["l.*"], from_fields=True).endswith("place=free")
    assert arguments(job, "pbspro", from_fields=True).endswith("place=scatter")
    assert "a node of its own" in read(job, "local").notices[0]
    assert read(job, "pbspro").job.environment["OMP_NUM_THREADS"] == "2"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-l walltime=soon", "not a time"),
        ("-l select=1:mem=1.5gb", "not a size"),
        ("-W block=true", "would block qsub"),
        ("-l select=1,mem=1gb", "-l mem together with -l select"),
        ("-l walltime=", "NAME=VALUE"),
        ("-j yes", "not one of oe, eo, n"),
        ("-Y", "option -Y not recognized"),
        ("-I", "'I' would block qsub"),
    ],
    ids=str,
)
def test_refusals(line, cause):
    with pytest.raises(UnsupportedFeature, match=cause):
        arguments(qsub(line), "pbspro", allow_native=["*"])


def test_a_sites_chunk_resource_is_not_portable():
    with pytest.raises(UnsupportedFeature, match=r"'select\.ib' is for pbspro"):
        arguments(qsub("-l select=1:ib=true"), "local")


def test_indented_lines_quoted_commas_and_kept_output():
    job = read(script("  #PBS", """-v "A='1,2',B=3" -h -k o -j oe -l ncpus=2"""), "pbspro").job
    assert (job.environment["A"], job.environment["B"], job.hold) == ("1,2", "3", True)
    assert (job.stdout, job.stderr) == ("${HOME}/${name}.o${native_number}", "/dev/stdout")
    assert job.resources == Resources(nodes=1, tasks=1, cpus_per_task=2)


def test_an_array_on_the_stand_in(tmp_path_factory, tmp_path):
    body = "echo $PBS_JOBNAME $PBS_ARRAY_INDEX $PBS_ARRAY_ID $PBS_O_WORKDIR; echo $PBS_JOBID >&2"
    job = qsub("-N run -J 0-5:5 -e e^array_index^", body=body, submit_directory=str(tmp_path))
    with stand_in.serving("pbspro", tmp_path_factory) as service:
        number = service.run(job).id
    assert written(tmp_path) == {
        **{f"run.o{number}.{index}": f"run {index} {number}[] {tmp_path}\n" for index in (0, 5)},
        "e0": "1[0].head\n",
        "e5": "1[5].head\n",
    }


def test_a_portable_script_runs_on_another_backend(service, tmp_path):
    (tmp_path / "logs").mkdir()
    lines = ("-N far -j eo -e logs", "-l select=1:ncpus=2:mem=1gb,walltime=1:00")
    body = "cd $PBS_O_WORKDIR; echo $PWD $PBS_JOBID $NCPUS $OMP_NUM_THREADS"
    job = service.run(qsub(*lines, body=body, submit_directory=str(tmp_path)))
    assert written(tmp_path) == {f"logs/{job.native_id}.ER": f"{tmp_path} {job.native_id} 2 2\n"}
