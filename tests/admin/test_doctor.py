"""What a site adds by plain configuration, and `besgate doctor`."""

import os
import re

import attrs
import pytest

from besgate import Resources
from besgate.admin.doctor import _hurried
from besgate.backend import Layout
from besgate.config import Config
from besgate.model import UnsupportedFeature
from support import ROOT, missing, sh
from support.fixtures import LOCAL, SLURM
from support.servers import program
from support.service import BESGATE, isolated_environment, run_cli


@pytest.fixture
def doctor(tmp_path):
    def doctor(config, *options, environment=None):
        (tmp_path / "c.toml").write_text(f"state = 'state'\n{config}")
        environment = isolated_environment(tmp_path) | (environment or {})
        return run_cli("doctor", "--config", tmp_path / "c.toml", *options, environment=environment)

    return doctor


def test_a_prologue_comes_first_and_site_options_last(start_service):
    table = LOCAL | {"prologue": ["export A=site"], "options": {"wall_time": "2"}}
    service = start_service({"backends.local": table})
    job = sh("echo $A; exec sleep 600", setup=["A=$A,user"], resources=Resources(wall_time=600))
    ended = service.run(job)
    assert (ended.outcome, service.client.output(ended.id)) == ("time_limit", b"site,user\n")


@pytest.mark.slurm
def test_a_default_queue_applies_only_where_a_job_names_none(start_service, cluster):
    table = SLURM | {"default_queue": "nosuchqueue", "environment": cluster.environment}
    service = start_service({"backends.slurm": table})
    assert "nosuchqueue" in service.run(sh("true")).reason
    assert service.run(sh("true", resources=Resources(queue="batch"))).outcome == "succeeded"


def test_doctor_passes_a_sound_set_up_and_leaves_nothing(doctor, tmp_path):
    examined = doctor("")
    assert (examined.returncode, examined.stdout.count("ok  ")) == (0, 4)
    assert list((tmp_path / "state/jobs").iterdir()) == []


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("jobs.directory = 'c.toml'", "set `jobs.directory`"),
        (
            "backends.local.prologue = ['module load nothing']",
            "(module) failed or exited. Check",
        ),
    ],
)
def test_doctor_says_how_to_mend(doctor, config, said):
    examined = doctor(config)
    assert (examined.returncode, said in examined.stdout) == (1, True), examined.stdout


@pytest.mark.parametrize(
    ("own", "patience", "limit"), [("60s", 15, 15), ("60s", 1, 10), ("3s", 15, 3), ("60s", 120, 60)]
)
def test_doctors_timeout_bounds_each_call_to_the_scheduler(own, patience, limit):
    config = _hurried(Config(backends={"local": {"timeout": own}}), patience)
    assert config.open_backend("local").settings.timeout == limit


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("", "ok      slurm: test job"),
        ("commands = '/nowhere'", "set the backend's `commands`"),
        ("environment.SLURM_CONF = '/dev/null'", "FAILED  slurm: scheduler"),
        ("default_queue = 'nosuchqueue'", "Invalid partition name specified. If"),
        ("options.hold = ''", "not finished yet (JobHeldUser)"),
    ],
)
def test_doctor_on_slurm(doctor, cluster, table, said):
    wait = "2s" if "hold" in table else "1m"
    examined = doctor(
        f"[backends.slurm]\n{table}", "--timeout", wait, environment=cluster.environment
    )
    assert (examined.returncode, said in examined.stdout) == (bool(table), True), examined.stdout
    assert cluster.live("besgate-doctor") == []


@pytest.mark.slurm
def test_doctor_finds_a_job_directory_that_the_nodes_do_not_see(cluster, tmp_path):
    (tmp_path / "c.toml").write_text("state = 'state'\nbackends.slurm.grace = 0")
    (state := tmp_path / "state").mkdir()
    # In a mount namespace of its own, doctor has a directory that Slurm's nodes do not have.
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && "$@" || :', state]
    said = cluster.run(*private, *BESGATE, "doctor", "--config", tmp_path / "c.toml")
    assert "left no trace" in said
    assert "Set `jobs.directory`" in said


@pytest.mark.slurm
def test_doctor_names_a_job_directory_with_no_symbolic_links(cluster, tmp_path):
    if not os.access("/dev/fuse", os.W_OK):
        missing("FUSE")
    (tmp_path / "c.toml").write_text("state = 'state'\njobs.directory = 'jobs'\n[backends.slurm]")
    (jobs := tmp_path / "jobs").mkdir()
    (disk := tmp_path / "disk").mkdir()
    mounted = f'{program("bindfs")} --resolve-symlinks "{disk}" "$0" && "$@"; umount "$0"'
    private = ["unshare", "--mount", "sh", "-c", mounted, jobs]
    said = cluster.run(*private, *BESGATE, "doctor", "--config", tmp_path / "c.toml")
    assert "has no symbolic links" in said
    assert ("set jobs.directory" in said, "default_queue" in said) == (True, False)


@pytest.mark.parametrize(
    ("wanted", "layout"),
    [
        ({}, (1, 1, 1, None, None)),
        ({"cpus": 8, "memory_per_cpu": 10}, (8, 1, None, 80, None)),
        ({"cpus": 8, "cpus_per_node": 4, "disk_per_node": 5}, (8, 1, 2, None, 10)),
        ({"nodes": 2, "cpus_per_node": 4, "tasks": 2, "memory_per_node": 3}, (2, 4, 2, 6, None)),
        ({"cpus_per_task": 4, "memory": 7}, (1, 4, 1, 7, None)),
        ({"tasks": 4, "gpus_per_node": 1}, (4, 1, 1, None, None)),
    ],
    ids=str,
)
def test_layout(wanted, layout):
    assert attrs.astuple(Layout.of(Resources(**wanted))) == layout


def test_a_layout_that_does_not_divide_is_refused_by_name():
    with pytest.raises(UnsupportedFeature) as refusal:
        Layout.of(Resources(nodes=2, tasks=3))
    assert refusal.value.names == ("nodes", "tasks")


def test_no_file_in_the_core_names_a_scheduler():
    names = re.compile(rb"(?i)slurm|sbatch|\bsge\b|grid ?engine|condor|\bpbs|torque|lsf\b|bsub")
    files = [p for p in (ROOT / "core").rglob("*") if p.is_file() and p.suffix != ".pyc"]
    assert len(files) > 100
    assert [path.name for path in files if names.search(path.read_bytes())] == []
