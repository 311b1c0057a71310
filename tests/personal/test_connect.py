"""`besgate connect`, through a real sshd to a real Slurm."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest

from besgate import Client
from besgate.client.ssh import SshTarget
from besgate.config import load_config
from besgate.model import ConfigError, Staging
from support import Gate, eventually, lines, sh, ssh
from support.service import foreign_packages

slurm = pytest.mark.slurm
URL = f"ssh://{ssh.NAME}"


@pytest.fixture(scope="module")
def connected(cluster):
    with ssh.site(cluster.environment) as site:
        site.config.parent.mkdir()
        site.config.write_text("# mine\n[limits]\njobs_per_request = 77\n")
        site.greeting = site.connect().stderr
        yield site
        assert "Traceback" not in (site.state / "service.log").read_text()


@pytest.fixture
def site(connected, monkeypatch):
    """As it was after `connect`, and with a `Client` in this process on its laptop."""
    for name in ("PATH", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, connected.environment[name])
    yield connected
    connected.use_shell("bash")
    connected.write_profiles(connected.login_environment)
    connected.land_on(connected.nodes[0])


def backend_of(url):
    with Client(url) as client:
        return client.info().backends[0].driver


@slurm
def test_a_job_and_its_files_reach_the_scheduler_that_is_there(site, tmp_path):
    assert "jobs go to slurm" in site.greeting
    assert site.config.read_text().startswith("# mine\n[limits]\njobs_per_request = 77\n")
    (tmp_path / "in").write_bytes(content := os.urandom(20_000_000))
    script = "cp in out; scontrol show job $SLURM_JOB_ID | grep Comment; exit 3"
    flags = ("--in", "in", "--out", "out", "--native", "slurm:comment=any")
    flags += ("--env", f"SLURM_CONF={site.login_environment['SLURM_CONF']}")
    done = site.cli("run", *flags, "--", "sh", "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout.split()) == (3, ["Comment=any"]), done.stderr
    assert (tmp_path / "out").read_bytes() == content


@slurm
def test_threads_share_one_session_and_a_stalled_one_holds_up_no_other(site):
    with Client(URL) as client, ThreadPoolExecutor(30) as threads:
        job = client.submit(sh("head -c 30000000 /dev/zero"))
        ended = list(threads.map(client.wait, [job.id] * 30))  # sshd allows 10 sessions
        assert {each.outcome for each in ended} == {"succeeded"}
        first = next(stalled := client.read_output(job.id, "stdout"))
        assert threads.submit(client.whoami).result(10).role == "admin"
        assert len(site.nodes[0].processes("--relay")) == 1
        assert len(first) + sum(map(len, stalled)) == 30_000_000
    eventually(lambda: not site.nodes[0].processes("--relay"))


@slurm
def test_the_service_is_detached_and_has_only_a_private_socket(site):
    backend_of(URL)
    front, *_ = processes = site.nodes[0].service()
    assert os.getsid(front.pid) == front.pid
    assert [each.laddr for process in processes for each in process.net_connections("inet")] == []
    (path,) = {each.laddr for each in front.net_connections("unix")} - {""}
    asked = subprocess.run(["test", "-e", path], user="nobody", group="nogroup", extra_groups=[])
    assert (asked.returncode, Path(path).is_socket()) == (1, True)


@slurm
def test_a_wait_outlives_the_service_and_ssh_and_gets_what_happened_meanwhile(site, cluster):
    node, gates = site.nodes[0], [Gate(site.root, name) for name in ("good", "bad")]
    with Client(URL) as client:
        ids = [client.submit(gate.job(f"exit {n * 7}")).id for n, gate in enumerate(gates)]
        for gate in gates:
            gate.wait_for_start()
        natives = [eventually(lambda n=n: client.get(n).native_id) for n in ids]
    eventually(lambda: not node.processes("--relay"))
    waiting = site.start_cli("wait", "--json", *ids)
    front = node.service()[0]  # one socket with its path listens, and the next is the client's
    eventually(lambda: sum(bool(each.laddr) for each in front.net_connections("unix")) > 1)
    waiting.send_signal(signal.SIGSTOP)
    ssh.send([*node.processes("sshd: root", "--relay"), *node.service()])
    for gate in gates:
        gate.open()
    eventually(lambda: not any(cluster.show(n)["JobState"] == "RUNNING" for n in natives))
    assert node.service() == []
    waiting.send_signal(signal.SIGCONT)
    output, errors = waiting.communicate(timeout=60)
    results = [(job["outcome"], job["exit_code"]) for job in json.loads(output)]
    assert results == [("succeeded", 0), ("exit_nonzero", 7)], errors
    assert [gate.starts for gate in gates] == [1, 1]


@slurm
def test_work_goes_on_after_a_disconnect_and_the_next_command_takes_new_settings(site):
    node, gate, settings = site.nodes[0], Gate(site.root, "shut"), site.config.read_text()
    (done := site.root / "done").mkdir()
    touch = sh("touch $1/$i", done, sweep={"i": "1..3"}, max_concurrent=1)
    with Client(URL) as client:
        first = client.submit(
            gate.job("echo >out", staging=[Staging("out", target=f"file://{done}/out")])
        )
        then = client.submit(attrs.evolve(touch, after_success=[first.id]))
        held = client.submit(sh("true", hold=True))
    ssh.send(killed := node.service())  # even one that has died is started for its jobs
    eventually(lambda: not any(map(ssh.is_alive, killed)))
    assert f"unfinished jobs ({first.id}, {then.id}, {held.id})" in site.cli("disconnect").stderr
    eventually(lambda: not node.processes("--relay"))
    gate.open()
    eventually(lambda: {file.name for file in done.iterdir()} == {"out", "1", "2", "3"})

    front = node.service()[0]
    site.config.write_text(f"server.nmae = 'new'\n{settings}")
    assert ("nmae" in site.cli("status").stderr, ssh.is_alive(front)) == (True, True)
    site.config.write_text(f"server.name = 'new'\n{settings}")
    with Client(URL) as client:
        assert client.info().name == "new"
        client.cancel(held.id)
        assert [client.wait(job.id).outcome for job in (then, held)] == ["succeeded", "cancelled"]
    site.config.write_text(settings)
    assert site.cli("disconnect").stderr == ""
    eventually(lambda: not node.processes("besgate.admin", "besgate.engine"))


@slurm
def test_a_login_may_have_another_pythons_packages_and_home(site):
    site.cli("disconnect")
    theirs = foreign_packages(site.root / "foreign") | {"PYTHONHOME": str(site.root / "foreign")}
    site.write_profiles(site.login_environment | theirs)
    done = site.cli("run", "--", "printenv", *theirs)
    assert done.stdout.split()[-2:] == list(theirs.values()), done.stderr
    assert site.cli("disconnect").returncode == 0


@slurm
def test_clients_here_and_there_start_one_service_between_them(site):
    with Client(URL) as client, ThreadPoolExecutor() as threads:
        client.info()
        (relay,) = site.nodes[0].processes("--relay")
        ssh.send(site.nodes[0].service())
        there = threads.submit(site.run_there, "besgate", "status")
        here = threads.submit(site.cli, "status")
        assert client.info().accepting
        assert ("slurm" in there.result().stdout, "slurm" in here.result().stdout) == (True, True)
        assert ssh.is_alive(relay)  # so there was no new login
    eventually(lambda: len(site.nodes[0].processes("besgate.personal")) == 1)
    assert len(list(site.state.glob("tenures/*"))) == 1


@slurm
def test_a_service_whose_socket_is_cleaned_away_is_replaced(site):
    backend_of(URL)
    (address,) = site.state.glob("tenures/*/address")
    Path(address.read_text()).unlink()
    assert backend_of(URL) == "slurm"


@slurm
def test_a_password_is_asked_once_and_a_jump_host_is_used(site, tmp_path, monkeypatch):
    jump = site.add_node(forwarding=True)
    site.land_on(site.nodes[0], f"ProxyJump {jump.name}\nPubkeyAuthentication no\nRequestTTY force")
    ssh.write_script(tmp_path / "ask", f"echo >>{tmp_path}/asked; cat {tmp_path}/password")
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "ask"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    (tmp_path / "password").write_text(ssh.PASSWORD)
    assert [backend_of(URL) for _ in range(2)] == ["slurm"] * 2
    assert len(lines(tmp_path / "asked")) == 1
    assert "Accepted" in (site.root / f"{jump.name}.log").read_text()


@slurm
def test_ctrl_c_reaches_ssh_too_and_still_cancels(site):
    command = ("run", "--", "sh", "-c", "echo up; sleep 600")
    running = site.start_cli(*command, start_new_session=True)
    assert running.stdout.readline() == "up\n"
    os.killpg(running.pid, signal.SIGINT)
    assert "cancelled on request" in running.communicate(timeout=60)[1]


@slurm
def test_as_on_windows_a_client_is_one_login(site, monkeypatch):
    monkeypatch.setattr("besgate.client.ssh.sys", SimpleNamespace(platform="win32"))
    before = site.logins()
    with Client(URL) as client, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda _: client.info().accepting, range(8)))
    assert site.logins() == before + 1


@slurm
def test_a_refused_login_is_not_tried_over_and_over(site):
    with Client(f"ssh://nobody@{ssh.NAME}") as client:
        site.land_on(site.nodes[0], "BatchMode yes")
        for _ in range(3):
            with pytest.raises(ConfigError, match=r"cannot log in: .*Permission denied"):
                client.info()
    log = site.root / "login1.log"
    assert eventually(lambda: log.read_text().count("closed by invalid user")) == 1


@slurm
@pytest.mark.parametrize("shell", ["tcsh", "fish"])
def test_any_login_shell_lends_its_path(site, shell):
    site.use_shell(shell)
    site.land_on(site.nodes[0], f"ControlPath {site.root}/{shell}\nControlPersist 1")
    assert backend_of(URL) == "slurm"
    assert (site.root / shell).is_socket()  # the user's own settings are followed


@slurm
def test_besgate_may_be_in_a_venv_and_the_error_says_so(site):
    site.write_profiles({})
    refused = site.cli("connect", "other", URL)
    assert (refused.returncode, "pip install SOURCE" in refused.stderr) == (1, True)
    (site.home / "it's a $venv!").symlink_to(sys.prefix)
    assert site.cli("connect", "other", URL, "--venv", "~/it's a $venv!").returncode == 0
    assert "slurm" in site.cli("--service", "other", "status").stdout


@slurm
def test_local_is_only_used_when_asked_for_and_a_choice_is_remembered(cluster):
    with ssh.site() as site:
        (site.home / "bin").mkdir()
        (site.home / "bin/besgate").symlink_to(Path(sys.executable).with_name("besgate"))
        site.write_profiles({"PATH": f"{site.home}/bin"})
        refused = site.cli("connect", ssh.NAME, URL).stderr
        assert "no scheduler answers" in refused
        assert "[slurm: cannot find sbatch" in refused

        (twin := site.home / "twin-1.dist-info").mkdir()
        (twin / "METADATA").write_text("Name: twin\nVersion: 1\n")
        entry = "[besgate.backends]\ntwin = besgate_slurm:SlurmBackend\n"
        (twin / "entry_points.txt").write_text(entry)
        variables = site.login_environment | cluster.environment | {"PYTHONPATH": str(site.home)}
        site.write_profiles(variables)
        refused = site.cli("connect", ssh.NAME, URL).stderr
        assert "several schedulers answer (slurm, twin)" in refused
        assert not site.config.exists()

        assert "jobs go to local" in site.connect("--backend", "local").stderr
        assert site.cli("disconnect").returncode == 0
        eventually(lambda: not site.nodes[0].processes("besgate", "sshd: root"))
        site.config.write_text(f"server.stop_when_idle = 1\n{site.config.read_text()}")
        assert "local" in site.cli("status").stdout
        eventually(lambda: not site.nodes[0].service())


def bootstrap(home, venv=None, profile="", sh="/bin/sh"):
    """What a besgate in ~/v prints, with this program as /bin/sh."""
    (home / "v/bin").mkdir(parents=True)
    ssh.write_script(home / "v/bin/besgate", 'echo "$ZONE" "$@"')
    (home / ".profile").write_text(f"export ZONE=lent PATH=~/v/bin:$PATH\n{profile}\n")
    (home / "sh").symlink_to(sh)
    script = SshTarget(host="h", venv=venv).bootstrap.replace(b"/bin/sh", bytes(home / "sh"))
    variables = {"HOME": str(home), "SHELL": "/bin/bash", "PATH": "/usr/bin:/bin"}
    return subprocess.run(home / "sh", input=script, env=variables, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("sh", ["/bin/sh", "/bin/bash"])
@pytest.mark.parametrize(
    "profile",
    ["export UID EUID PPID SHELLOPTS BASHOPTS", "exec /bin/sh", "cat; f() { :; }; export -f f"],
)
def test_an_odd_profile_still_lends_its_environment(tmp_path, profile, sh):
    assert bootstrap(tmp_path, profile=profile, sh=sh) == b"lent serve --relay\n"


@pytest.mark.parametrize("venv", ["v", "~/v", "{home}/v", "~root/../{home}/v"])
def test_a_venv_may_start_at_any_home(tmp_path, venv):
    assert bootstrap(tmp_path, venv.format(home=tmp_path)) == b"lent serve --relay\n"


@pytest.mark.parametrize("venv", ["~$(echo ran)", "~;echo ran;", "/`echo ran`", "'\necho ran\n'"])
def test_a_venv_is_only_text(tmp_path, venv):
    assert bootstrap(tmp_path, venv) == b""


def test_only_a_refusal_by_ssh_is_called_a_failed_login(tmp_path, monkeypatch):
    ssh.write_script(tmp_path / "ssh", "echo 'sh: python3: Permission denied' >&2; exit 126")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    with Client(URL) as client, pytest.raises(ConfigError, match=r"did not start there, .* 126"):
        client.info()


def test_a_service_for_oneself_allows_more_unless_its_file_says_otherwise(tmp_path):
    def allowed(text):
        (tmp_path / "c.toml").write_text(text)
        config = load_config(tmp_path / "c.toml", for_oneself=True)
        return config.jobs.max_reruns, config.open_backend("local").settings.allow_native

    assert allowed("") == (1000, None)
    assert allowed("jobs.max_reruns = 3\nbackends.local.allow_native = []") == (3, ())


@pytest.mark.parametrize(
    "url",
    [
        *("ssh://-oProxyCommand=id", "ssh://-l@host", "ssh://a@-b", "ssh://$(id)", "ssh://a b"),
        *("ssh://", "ssh://host:0", "ssh://host:65536", "ssh://me:secret@host", "ssh://host/path"),
    ],
)
def test_only_a_host_is_given_to_ssh(url):
    with pytest.raises(ConfigError, match=r"does not have the form ssh://\[USER@\]HOST"):
        Client(url)
