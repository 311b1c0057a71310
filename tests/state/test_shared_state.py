"""A state that several hosts see, on a file system whose locks are not shared."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomlkit

from besgate import Client
from besgate.config import Config
from besgate.fronts.problems import problem_of
from besgate.model import ConfigError, ServiceUnavailable
from besgate.personal import locate as finder
from besgate.state.lease import StateInUse, StateLease
from besgate.state.opening import open_state
from besgate.store.sqlite import Sqlite
from support import Gate, eventually, sh, ssh
from support.fixtures import SLURM
from support.servers import scripted

URL = f"ssh://{ssh.NAME}"


def lapse(state):
    """Spares the test most of the wait for a pulse that has stopped."""
    os.utime(StateLease.newest(state).directory / "pulse", (0, 0))


def take_over(state):
    StateLease.newest(state).end()
    return open_state(Config(state=state), exclusive=True)


def test_of_many_that_begin_at_once_one_does(tmp_path):
    def begin(_):
        with contextlib.suppress(StateInUse):
            return StateLease.begin(tmp_path)

    with ThreadPoolExecutor(8) as threads:
        for number in range(1, 8):
            (won,) = filter(None, threads.map(begin, range(8)))
            assert won.number == number
            won.end()


def test_a_commit_that_a_takeover_overtakes_is_neither_acknowledged_nor_inherited(tmp_path):
    script = """if True:
        import sys, pathlib
        from besgate.store.sqlite import Sqlite
        with Sqlite(pathlib.Path(sys.argv[1])).write() as write:
            write.run("PRAGMA cache_size = 1")  # so that it spills into the file
            write.run("UPDATE facts SET value = json_quote(hex(zeroblob(500000)))")
            print(flush=True), input()
        print("acknowledged")
    """
    with open_state(Config(state=tmp_path), exclusive=True) as (_, store):
        store.key_values.set("kept", "from before it was shared")
    StateLease.begin(tmp_path).end()  # one that died before it had made its copy
    with open_state(Config(state=tmp_path), exclusive=True) as (config, _):
        pass
    (config.database.parent / "pulse").mkdir()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, config.database], **pipes) as frozen:
        frozen.stdout.readline()
        assert config.database.stat().st_size > 500_000
        with take_over(tmp_path) as (_, store):
            output, errors = frozen.communicate(b"\n")
            assert (output, b"Superseded" in errors) == (b"", True)
            assert store.key_values.get("kept", str) == "from before it was shared"
    assert [path.name for path in tmp_path.rglob("besgate.db")] == ["besgate.db"]


def test_a_tenure_that_ends_during_a_commit_fails_it_and_the_client_asks_again(tmp_path):
    state_lease = StateLease.begin(tmp_path)
    with (
        contextlib.closing(Sqlite(state_lease.directory / "besgate.db")) as database,
        pytest.raises(ServiceUnavailable, match="taken over") as raised,
        database.write() as write,
    ):
        write.driver.set_trace_callback(lambda sql: sql == "COMMIT" and state_lease.end())

    refusal = problem_of(raised.value)
    replies = iter([(refusal.content.encode(), refusal.status), (b'"from the successor"', 200)])
    with scripted() as server:
        server.answers["/api/v1/any"] = lambda request: request.reply(*next(replies))
        assert Client(server.url, "token").request("PUT", "/any") == "from the successor"


def test_a_start_over_quota_leaves_no_half_of_a_copy(tmp_path):
    (StateLease.begin(tmp_path).directory / "besgate.db").write_bytes(bytes(2_000_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(ConfigError, match="too large"), take_over(tmp_path):
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.rglob("besgate.*")) == [tmp_path / "tenures/1/besgate.db"]


def test_a_host_that_has_asked_for_the_service_gets_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "personal_state", lambda: tmp_path)
    monkeypatch.setattr(finder, "_TURN_SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)
    with socket.create_server("socket", family=socket.AF_UNIX):
        (state_lease := StateLease.begin(tmp_path)).publish("socket")
        (ours := finder.Locator(may_hop=False)).dial().close()
        state_lease.mark("leave")
        asked_at = time.monotonic()
        ours.dial().close()
    assert time.monotonic() >= asked_at + 0.2


@pytest.fixture(scope="module")
def two_nodes(cluster):
    with ssh.site(cluster.environment, network_home=True) as site:
        site.config.parent.mkdir()
        site.config.write_text(tomlkit.dumps({"backends": {"slurm": SLURM}}))
        site.add_node(network_home=True)
        yield site


@pytest.fixture
def site(two_nodes, monkeypatch):
    for name in ("PATH", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, two_nodes.environment[name])
    return two_nodes


@contextlib.contextmanager
def client_on(site, node):
    site.land_on(node)
    with Client(URL) as client:
        client.info()
        yield client


@pytest.mark.slurm
def test_the_service_follows_its_user_from_host_to_host(site):
    first, second = site.nodes
    with client_on(site, first) as client:
        running = client.submit((gate := Gate(site.root)).job("exit 4")).id
    lock = StateLease.newest(site.state).directory / "engine.lock"
    assert site.run_there("flock", "-n", lock, "true").returncode == 1
    site.land_on(second)
    assert site.run_there("flock", "-n", lock, "true").returncode == 0

    with client_on(site, second) as client:  # it cannot log in to the first, and so asks
        eventually(lambda: not first.service())
        before = client.submit(sh("true", after_any=[running])).id
    ssh.send(frozen := second.service(), signal.SIGSTOP)
    lapse(site.state)

    with client_on(site, first) as client:
        after = client.submit(sh("true")).id
        ssh.send(frozen, signal.SIGCONT)
        eventually(lambda: not any(map(ssh.is_alive, frozen)))

    site.trust_each_other()
    with client_on(site, second) as client:
        assert (bool(first.service()), second.service()) == (True, [])
        first.power_off()
        lapse(site.state)
        gate.open()
        assert [client.wait(n, 60).exit_code for n in (running, before, after)] == [4, 0, 0]
    assert (gate.starts, [running, before, after]) == (1, [1, 2, 3])


@pytest.mark.slurm
def test_a_service_comes_back_for_its_jobs_when_the_host_that_took_it_is_gone():
    with ssh.site(network_home=True) as site:
        first, ran = site.nodes[0], site.root / "ran"
        site.connect("--backend", "local")
        held = site.cli("submit", "--hold", "--", "touch", ran).stdout.strip()
        second = site.add_node(network_home=True)
        assert held in site.cli("list").stdout
        eventually(lambda: not first.service())
        second.power_off()
        lapse(site.state)
        eventually(first.service)  # with no command
        site.land_on(first)
        assert site.cli("release", held).returncode == 0
        eventually(ran.exists)
        eventually(lambda: not first.processes("standby"))


@pytest.mark.slurm
def test_a_plain_service_notices_a_network_file_system():
    with ssh.site(network_home=True) as site, ThreadPoolExecutor() as threads:
        first, state = site.nodes[0], site.home / ".local/state/besgate"
        serving = threads.submit(site.run_there, "besgate", "serve", "--port", "0")
        try:
            eventually(lambda: serving.done() or (state / "client.toml").exists())
            assert site.run_there("besgate", "user", "add", "ann").returncode == 0
            site.add_node(network_home=True)
            commands = ("besgate", "serve", "--port", "0"), ("besgate", "user", "list")
            for refused in threads.map(lambda command: site.run_there(*command), commands):
                assert "on login1) is already using" in refused.stderr
            assert not list(state.rglob("*-wal"))
        finally:
            first.power_off()
