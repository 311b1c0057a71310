"""Batch scripts on a real Grid Engine, beside the same scripts under plain `qsub`."""

import contextlib
import re

import pytest

from besgate import Job, Resources
from besgate.backend import read_seconds, read_size
from besgate.model import Change
from support import eventually, sge
from support.clusters import QUICK_POLLS
from support.dialects import written
from support.service import Service

pytestmark = pytest.mark.sge

# All that `qstat -j` shows, but for what makes the job besgate's own.
_OURS = re.compile(
    r"job_n|exec_file|submission|sge_o_|cwd|merge|std|shell_list|env_list|script_|restart"
    r"|scheduling|directive|submit_cmd"
)


@pytest.fixture(scope="module")
def cluster():
    with sge.cluster() as cluster:
        other = cluster.directory / "setup/orte"
        other.write_text(cluster.run("qconf", "-sp", "smp").replace("smp", "orte"))
        cluster.run("qconf", "-Ap", other)
        yield cluster


@pytest.fixture(scope="module")
def service(tmp_path_factory, cluster):
    site = QUICK_POLLS | {"allow_native": ["*"], "gpus": {"name": "gpu", "per": "job"}}
    root = tmp_path_factory.mktemp("sge")
    with contextlib.closing(Service(root, {"backends.sge": site}, cluster.environment)) as service:
        yield service.start()


@pytest.fixture
def both(service, cluster, tmp_path):
    """Submits from `ours` and from `theirs`, and gives our job and the plain one's number."""

    def submit(text):
        for name in ("ours", "theirs"):
            (tmp_path / name / "logs").mkdir(parents=True)
            (tmp_path / name / "old").write_text("kept\n")
        (file := tmp_path / "job.sh").write_text(text)
        job = Job(script=text, script_name=file.name, submit_directory=str(tmp_path / "ours"))
        plain = cluster.run("env", "-C", tmp_path / "theirs", "qsub", "-terse", file)
        return service.client.submit(job), re.match(r"\d+", plain)[0]

    return submit


def requested(cluster, number):
    untagged = re.sub(r"\|bg\w+|.* arch=\*\|bg\w+", "", cluster.run("qstat", "-j", number))
    pairs = re.findall(r"(?m)^(\w[^:\n]*): +(.*)$", untagged)
    shown = {name: value for name, value in pairs if not _OURS.match(name)}
    hard = dict(request.split("=") for request in shown.pop("hard resource_list").split(","))
    amounts = {"h_rt": read_seconds(hard.pop("h_rt")), "h_vmem": read_size(hard.pop("h_vmem"))}
    return shown | amounts | {name: value.lower() for name, value in hard.items()}


@pytest.mark.parametrize(
    "lines",
    [
        "-pe smp 4 -l h_rt=1:30:00,h_vmem=1.5G\n-l gpu=2 -l exclusive\n-q all.q -A grant -p -7",
        "-pe orte 2-6 -l h_rt=90,h_vmem=500M,h_stack=16M -q all.q@localhost\n-q all.q\n"
        "-m b -m e -M a@localhost -R y -notify -ac stage=1 -binding pe linear:2\n"
        "-soft -l arch=lx-amd64 -hard -l mem_free=1G  # -l s_rt=5",
    ],
    ids=["fields", "native"],
)
def test_the_resources_are_as_under_qsub(service, cluster, both, lines):
    lines = f"-a 203701010000\n{lines}".splitlines()
    job, plain = both("#!/bin/sh\ntrue\n" + "".join(f"#$ {line}\n" for line in lines))
    ours = requested(cluster, service.reach(job.id, "Queued").native_id)
    assert ours == requested(cluster, plain)
    assert "parallel environment" in ours


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ("-o logs -e $JOB_NAME-$USER-$HOSTNAME-$TASK_ID-<$JOB_ID>-${JOB_ID}$X", 3),
        ("-j y -o old -i /dev/null -v A=1,B=2", 1),
        ("-N steps -pe smp 2 -t 3-12:4 -e logs/$TASK_ID", 7),
        ("-t 5-6 -tc 1 -j y -o logs/", 3),
    ],
    ids=["patterns", "appended", "array", "in turn"],
)
def test_files_and_variables_are_as_under_qsub(service, cluster, both, tmp_path, lines, count):
    job, plain = both(f"""#!/bin/bash
#$ -cwd {lines}
echo $JOB_NAME $NSLOTS $SGE_TASK_{{ID,FIRST,LAST,STEPSIZE}} $A $B
echo $SGE_O_WORKDIR $PWD >&2
""")
    job = service.client.wait(job.id, 60)
    eventually(lambda: not re.search(rf"(?m)^ *{plain} ", cluster.run("qstat")))

    def files(name, number):
        return {
            re.sub(rf"(<|\.[oe]){number}\b", r"\1ID", path): text.replace(f"/{name}", "/DIRECTORY")
            for path, text in written(tmp_path / name).items()
        }

    first = service.client.get((job.member_ids or [job.id])[0])
    ours = files("ours", first.native_id.partition(".")[0])
    assert (ours, len(ours)) == (files("theirs", plain), count)


@pytest.mark.parametrize("indices", [[3, 7], [7], [0, 1, 7]], ids=str)
def test_a_members_numbers_name_itself_or_nothing(service, tmp_path, indices):
    text = """#!/bin/bash
#$ -cwd -t 1-9 -j y -o $TASK_ID
echo $SGE_TASK_{FIRST,LAST} $JOB_ID.$SGE_TASK_ID $(qstat -j $JOB_ID 2>/dev/null | grep -c ^job_num)
[ $SGE_TASK_ID != 7 ] || [ $RESTARTED = 1 ] || exit 99
"""
    sweep = {"SGE_TASK_ID": indices}
    job = service.run(Job(script=text, submit_directory=str(tmp_path), sweep=sweep))
    *first_run, first, last, own, listed = (tmp_path / "7").read_text().split()
    assert (job.outcome, len(first_run)) == ("succeeded", 4)
    if 0 in indices:
        assert (first, listed) == ("undefined", "0")
    else:
        native_id = service.client.get(job.member_ids[-1]).native_id
        assert (first, last, own, listed) == (str(indices[0]), "7", native_id, "1")


def test_a_script_is_followed_through_changes_to_its_name_and_requests(service, cluster):
    text = "#!/bin/sh\n#$ -N before -a 203701010000 -l h_rt=60\nexit 3\n"
    job = service.reach(service.client.submit(Job(script=text)).id, "Queued")
    service.client.modify(job.id, Change(resources=Resources(wall_time=90)))
    eventually(lambda: "h_rt=90" in cluster.run("qstat", "-j", "before"))
    cluster.run("qalter", "-N", "after", "-a", "200101010000", job.native_id)
    ended = service.client.wait(job.id, 60)
    assert (ended.native_id, ended.exit_code, ended.usage.cpus) == (job.native_id, 3, 1)


def test_a_hold_on_a_name_waits_for_our_job_of_that_name(service, cluster):
    first = service.client.submit(Job(script="#!/bin/sh\n#$ -N step.1 -a 203512010000\ntrue\n"))
    awaited = eventually(lambda: service.client.get(first.id).native_id)
    second = service.client.submit(Job(script="#!/bin/sh\n#$ -hold_jid step.1\ntrue\n"))
    held = eventually(lambda: service.client.get(second.id).native_id)
    assert re.search(rf"jid_predecessor_list: +{awaited}\b", cluster.run("qstat", "-j", held))
    service.client.cancel(first.id)
    assert service.client.wait(second.id, 60).exit_code == 0
