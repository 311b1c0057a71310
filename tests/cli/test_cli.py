"""The command line."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import attrs
import click
import pytest
from click.testing import CliRunner

from besgate import Client, Job, Limits, Resources, cli
from besgate.cli.commands import wait as waiting
from besgate.model import NotAuthenticated
from support import ROOT, eventually, sh
from support.service import BESGATE, free_port, isolated_environment, run_cli

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def alone(tmp_path):
    """The CLI of someone who has configured no service."""

    def alone(*arguments, environment=None, **options):
        environment = isolated_environment(tmp_path) | (environment or {})
        return run_cli(*arguments, environment=environment, **options)

    return alone


def test_run_passes_on_the_streams_and_the_exit_code(service):
    ran = service.cli(
        "run", "--", "sh", "-c", "printf 'out\\377'; echo err >&2; exit 7", text=False
    )
    assert (ran.returncode, ran.stdout) == (7, b"out\xff")
    assert f"on backend local of {service.url}\nerr\n".encode() in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give one FILE"),
        (["echo", "hello"], "after `--`"),
        (["absent.jsdl"], "cannot read absent.jsdl"),
        (["/bin/true"], "besgate run -- /bin/true"),
        (["/etc/passwd"], "not JSDL, JSON or a script"),
        (["--no-such-flag", "--", "true"], "--no-such-flag"),
        (["--memory", "4", "--", "true"], "with a unit"),
        (["-t", "10", "--", "true"], "write it as 10s, 10m or 10h"),
        (["--termination-time", "10", "--", "true"], "a time from now, as 2d"),
        (["--env", "A", "--", "true"], "NAME=VALUE"),
        (["--queue", "q", "--", "true"], "queue"),
        (["--queue", "q", ROOT / "examples/hello.jsdl"], "cannot change a JSDL file"),
        (["--chdir", "/no/such/place", "--", "true"], "/no/such/place"),
    ],
    ids=str,
)
def test_run_keeps_one_exit_code_for_its_own_failures(service, arguments, cause):
    failed = service.cli("run", *arguments)
    assert (failed.returncode, failed.stdout, cause in failed.stderr) == (125, "", True)


def test_run_warns_of_slips_and_goes_on(service, tmp_path):
    (tmp_path / "data").touch()
    ran = service.cli_on(
        "laptop", "run", "--sweep", "i=1", "--", "echo", "{j}", "data", cwd=tmp_path
    )
    assert (ran.stdout, "{j} stays" in ran.stderr, "`--in data`" in ran.stderr) == (
        "{j} data\n",
        True,
        True,
    )


def test_run_with_no_service_starts_a_private_one_and_leaves_nothing(alone, tmp_path):
    ran = alone("run", "--", "pwd", cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (0, f"{tmp_path}\n")
    assert (
        ran.stderr == f"besgate: job 1 runs in {tmp_path}, on backend local of a private service\n"
    )
    assert list((tmp_path / "cache/besgate").iterdir()) == []


def test_a_private_service_keeps_the_files_that_a_job_wrote(alone):
    job = json.dumps({"executable": "touch", "arguments": ["result"]})
    kept = alone("run", "-", input=job).stderr.rpartition(" are in ")[2].strip()
    assert Path(kept, "result").exists()


def test_run_never_falls_back_from_a_service_that_was_chosen(alone):
    chosen = {"BESGATE_URL": f"http://127.0.0.1:{free_port()}", "BESGATE_TOKEN": "t"}
    failed = alone("run", "--", "true", environment=chosen)
    assert (failed.returncode, "cannot reach" in failed.stderr) == (125, True)


@pytest.mark.slurm
def test_a_private_service_in_front_of_slurm(alone, cluster):
    command = "run", "--backend", "slurm", "--host", "n2", "--", "printenv", "SLURM_JOB_NODELIST"
    assert alone(*command, environment=cluster.environment).stdout == "n2\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_ctrl_c_or_a_closed_terminal_cancels_the_job(tmp_path, number):
    heeding = "env", "--default-signal"  # tests that run in the background inherit ignoring these
    command = [*heeding, *BESGATE, "run", "--", "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen(
        command, env=isolated_environment(tmp_path), process_group=0, **PIPES
    ) as run:
        pid = int(run.stdout.readline())
        os.killpg(run.pid, number)
        assert "Cancelled" in run.stderr.read()
    assert run.returncode == 130
    assert not Path(f"/proc/{pid}").exists()


def test_flags_spell_the_same_job_as_json(service, tmp_path):
    flags = [
        *("--name", "n", "--label", "k=a=b", "-e", "A=", "--setup", "true", "--rerunnable"),
        *("-t", "1.5m", "--memory", "1G", "--cpus-per-task", "2", "--limit-core-dump", "0"),
    ]
    wanted = Job(
        "echo",
        ["--help", "--", "-e"],
        name="n",
        labels={"k": "a=b"},
        environment={"A": ""},
        setup=["true"],
        rerunnable=True,
        resources=Resources(wall_time=90, memory=2**30, cpus_per_task=2),
        limits=Limits(core_dump=0),
    )
    submitted = service.cli_on("laptop", "submit", *flags, "--", "echo", *wanted.arguments)
    assert service.client.description(int(submitted.stdout)) == wanted
    (tmp_path / "job.json").write_text(json.dumps(attrs.asdict(wanted)))
    changed = json.loads(
        service.cli("submit", tmp_path / "job.json", "--name", "m", "--json").stdout
    )
    assert service.client.description(changed["id"]) == attrs.evolve(wanted, name="m")


def test_slurms_word_for_a_project_is_taken(alone):
    read = json.loads(alone("check", "--json", "--account", "p7", "--", "true").stdout)
    assert read["resources"]["project"] == "p7"


def test_help_lists_each_command_once_under_a_heading():
    context = click.Context(cli.besgate)
    commands = cli.besgate.get_help(context).partition("\nRun jobs:\n")[2]
    assert re.findall(r"(?m)^  (\S+)", commands) == cli.besgate.list_commands(context)


def test_status_list_wait_and_logs(service):
    job_id = service.client.submit(sh("echo out; echo err >&2; exit 3", name="[red]\n\x9b2J")).id
    waited = service.cli("wait", job_id, "--json")
    assert (waited.returncode, json.loads(waited.stdout)["state"]) == (3, "Finished")
    assert json.loads(service.cli("status", job_id, "--json").stdout) == json.loads(waited.stdout)
    assert "exit code  3\n" in service.cli("status", job_id).stdout
    heading, row = service.cli("list", "--limit", 1).stdout.splitlines()
    assert (heading.split()[0], row.split()[:2]) == ("ID", [str(job_id), r"[red]\n\x9b2J"])
    assert json.loads(service.cli("list", "--json").stdout)[0]["id"] == job_id
    logs = service.cli("logs", job_id)
    assert (logs.stdout, logs.stderr) == ("out\n", "err\n")
    first = json.loads(service.cli("logs", job_id, "--json").stdout.splitlines()[0])
    assert first == {"stream": "stdout", "text": "out\n"}


def test_a_sweeps_failed_members_are_named_and_can_be_listed(service):
    ran = service.cli("run", "--name", "mixed", "--sweep", "i=0,2", "--", "sh", "-c", "exit {i}")
    (sweep,) = service.client.jobs({"job_name": "mixed", "outcome": "exit_nonzero"})
    named = f"{sweep.member_ids[1]} (exit code 2)\n"
    assert ran.stderr.endswith(f"failed members: {named}")
    assert f"failed members  {named}" in service.cli("status", sweep.id).stdout
    _, row = service.cli(
        "list", "--parent", sweep.id, "--outcome", "unsuccessful"
    ).stdout.splitlines()
    assert re.match(rf"{sweep.member_ids[1]} .* exit_nonzero +2 ", row)
    assert "--outcome unsuccessful" in service.cli("list", "--state", "failed").stderr


def test_logs_says_why_a_job_never_ran(service):
    absent = service.run(Job("no-such-program"))
    for job in (absent, service.run(sh("true", after_success=absent.id))):
        assert job.reason in service.cli("logs", job.id).stderr


def test_logs_follow_prints_output_as_it_comes(service, gate):
    job = service.client.submit(gate.job("echo last", first="echo first"))
    command = [*BESGATE, "logs", "--follow", str(job.id)]
    with subprocess.Popen(command, env=service.client_environment, **PIPES) as logs:
        assert logs.stdout.readline() == "first\n"
        gate.open()
        assert logs.stdout.read() == "last\n"
    assert logs.returncode == 0


def test_waiting_for_many_jobs_keeps_each_url_within_what_nginx_takes(service, monkeypatch):
    sweep = service.client.submit(sh("true", sweep={"n": "1..1000"}, hold=True))
    watched, watch = [], Client.watch

    def noted(client, *ids, **options):
        watched.append(ids)
        return watch(client, *ids, **options)

    monkeypatch.setattr(Client, "watch", noted)
    monkeypatch.setattr(waiting, "Client", lambda **_: service.client)
    arguments = [*map(str, sweep.member_ids), "--timeout", "0.1s"]
    assert CliRunner().invoke(waiting.wait_command, arguments).exit_code == 124
    service.client.cancel(sweep.id)
    assert [job_id for ids in watched for job_id in ids] == list(sweep.member_ids)
    assert max(map(len, watched)) * len("12345678%2C") < 8000  # with a busy site's ids


def test_wait_shows_a_live_line_in_a_terminal(service, gate):
    job = service.client.submit(gate.job())
    assert service.cli("wait", job.id, "--timeout", "0.1s").returncode == 124
    screen, terminal = pty.openpty()
    environment = service.client_environment | {"TERM": "xterm"}
    with subprocess.Popen(
        [*BESGATE, "wait", str(job.id)], env=environment, stderr=terminal
    ) as wait:
        eventually(lambda: b"Running (Executing)" in os.read(screen, 4096))
        gate.open()
    assert wait.returncode == 0
    os.close(screen)
    os.close(terminal)


def test_cancel_goes_on_past_an_unknown_id(service, gate):
    job = service.client.submit(gate.job())
    cancelled = service.cli("cancel", 10**9, job.id)
    assert (cancelled.returncode, "no job 1000000000" in cancelled.stderr) == (1, True)
    assert service.client.wait(job.id, 60).state == "Cancelled"


def test_start_and_requeue(service, gate):
    job = service.client.submit(gate.job(await_uploads=True, rerunnable=True))
    assert service.cli("start", job.id).returncode == 0
    service.reach(job.id, "Executing")
    assert service.cli("requeue", job.id, "--wall-time", "1h").returncode == 0
    gate.wait_for_start(2)
    gate.open()
    assert service.client.wait(job.id, 60).attempts == 2
    assert service.client.description(job.id).resources.wall_time == 3600


def test_token_revoke(service):
    token = service.client.create_token()
    assert service.cli("token", "revoke", token.id).returncode == 0
    with pytest.raises(NotAuthenticated):
        service.client_for(token.secret).whoami()


def test_the_service_its_nodes_and_its_queues(service):
    assert "local, healthy" in service.cli("status").stdout
    assert os.uname().nodename in service.cli("nodes").stdout
    assert json.loads(service.cli("nodes", "--json").stdout)[0]["cpus"] == 8
    assert json.loads(service.cli("queues", "--json").stdout) == []
    assert json.loads(service.cli("accepting", "on", "--json").stdout)["accepting"]


def test_check_needs_no_service(alone):
    shown = alone("check", ROOT / "examples/hello.jsdl").stdout
    assert "Backend local would run" in shown
    assert "exec /usr/bin/env" in shown
    refused = alone("check", "--gpus-per-node", 1, "--", "true")
    assert (refused.returncode, "gpus_per_node" in refused.stderr) == (1, True)


def test_clients_find_services_by_name(service, alone, tmp_path):
    assert "no service is configured" in alone("list").stderr
    (folder := tmp_path / "config/besgate").mkdir(parents=True)
    (folder / "client.toml").write_text(
        f'default = "old"\nservices.hpc = {{url = "{service.url}", token = "{service.token}"}}\n'
        f'services.old = {{url = "{service.url}", token = "revoked"}}\n'
    )
    assert "token is not valid" in alone("status").stderr
    assert service.url in alone("--service", "hpc", "status").stdout
    assert "did you mean 'hpc'" in alone("--service", "hcp", "status").stderr


def test_a_plugins_command_gets_the_chosen_service_from_a_plain_client(monkeypatch, tmp_path):
    (file := tmp_path / "client.toml").write_text(
        'services.first.url = "http://127.0.0.1:1"\nservices.hpc.url = "http://127.0.0.1:2"\n'
    )
    monkeypatch.setattr(os, "environ", {"BESGATE_CONFIG": str(file)})
    command = click.Command("where", callback=lambda: Client().url)
    monkeypatch.setattr(cli.besgate, "get_command", lambda *_: command)
    assert cli.besgate(["--service", "hpc", "where"], standalone_mode=False) == "http://127.0.0.1:2"


def test_a_plain_serve_is_found_with_no_configuration(alone, tmp_path):
    written = tmp_path / "state/besgate/client.toml"
    with subprocess.Popen(
        [*BESGATE, "serve", "--port", "0"], env=isolated_environment(tmp_path)
    ) as serve:
        try:
            ran = alone("run", "--", "pwd", cwd=tmp_path)  # at once, so it has to wait
            assert tomllib.loads(written.read_text())["url"] in ran.stderr
            assert ran.stdout == f"{tmp_path}\n"
            assert "not valid" in alone("list", environment={"BESGATE_TOKEN": "wrong"}).stderr
        finally:
            serve.send_signal(signal.SIGINT)
    assert serve.returncode == 0
    assert "a private service" in alone("run", "--", "true").stderr


def test_completion(service):
    def complete(words):
        request = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        environment = service.client_environment | request | {"_BESGATE_COMPLETE": "bash_complete"}
        return [line.partition(",")[2] for line in run_cli(environment=environment).stdout.split()]

    assert complete("besgate sub") == ["submit"]
    assert complete("besgate submit --wall") == ["--wall-time"]
    assert str(service.client.submit(sh("true")).id) in complete("besgate logs ")
    assert "_BESGATE_COMPLETE" in service.cli("completion", "bash").stdout
    assert "did you mean 'status'" in service.cli("statsu").stderr


def test_status_loads_nothing_heavy(service):
    job = service.run(sh("true"))
    command = [sys.executable, "-X", "importtime", "-m", "besgate", "status", str(job.id)]
    trace = subprocess.run(command, env=service.client_environment, check=True, **PIPES).stderr
    loaded = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "click" in loaded
    assert not loaded & {"rich", "lxml", "sqlite3", "uvicorn", "pluggy", "importlib.metadata"}


def test_a_job_runs_in_the_root_directory(alone):
    ran = alone("run", "--", "pwd", cwd="/")
    assert (ran.returncode, ran.stdout) == (0, "/\n"), ran.stderr


def test_the_owner_has_one_name_in_every_listing(service):
    assert service.cli("whoami").stdout.split()[:2] == ["owner", "admin"]
    assert service.cli("token", "list").stdout.split()[:2] == ["ID", "OWNER"]
