"""The service's configuration file."""

import pytest

from besgate.config import PostgresqlConfig, load_config
from besgate.model import ConfigError
from besgate.model.codec import parse_duration, parse_size
from support.service import isolated_environment, run_cli


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (tmp_path / "besgate.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "besgate.toml", **flags)

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sever]", "unknown key 'sever'; did you mean 'server'"),
        ("port = 1", "did you mean 'server.port'"),
        ("jobs.keep_four = 1", "jobs: unknown key 'keep_four'; did you mean 'keep_for'"),
        ("jobs.keep_for = 'a while'", "jobs.keep_for: 'a while' is not a time"),
        ("jobs.keep_for = 0", "'keep_for' must be > 0"),
        ("jobs.keep_for = inf", "jobs.keep_for: expected a finite number"),
        ("jobs.default_backend = 'locl'", "did you mean 'local'"),
        ("server.port = '80'", "server.port: expected a whole number"),
        ("server.port = 70000", "'port' must be <= 65535"),
        ("server.url = 'example.org'", "must have the form https://"),
        ("state = '~nosuchuser/x'", "no such home directory"),
        ("server.host = '0.0.0.0'", "without TLS"),
        ("server.host = '::'", "without TLS"),
        ("server.host = 'login.example.org'", "without TLS"),
        ("server.client_ca = 'ca.pem'", "client_ca has no effect without certificate"),
        ("server.proxies = ['proxy.example.org']", "is not an address"),
        ("service_user = 'besgate'", "the flag --service-user"),
        ("base = '/srv'", "unknown key 'base'"),
        ("tenur = 1", "expected one of backends, file_systems, files, jobs, limits, plugins, post"),
        ("backends.local.slot = 1", "backends.local: unknown key 'slot'; did you mean 'slots'"),
        ("backends.local.slots = 0", "'slots' must be > 0"),
        ("backends.main.driver = 'loacl'", "did you mean 'local'"),
        ("backends = {}", "at least one"),
        ("[server", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_valid_value(load, text, message):
    with pytest.raises(ConfigError) as error:
        load(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("postgresql = 'postgresql://me:s3cret@db/jobs'", "expected a table"),
        ("postgresql.url = 'postgresql://me:a@s3cret@db/jobs'", "written as %40"),
        ("postgresql.url = 'postgresql://me:s3cret/a@db/jobs'", "as %2F"),
        ("postgresql.url = 'mysql://me:s3cret@db/jobs'", "must have the form postgresql://"),
    ],
)
def test_a_mistake_in_the_databases_url_is_not_quoted(load, text, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(text)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_are_relative_to_the_file_and_flags_win(load, tmp_path, encoding):
    config = load("state = 'état'\r\n[server]\r\nport = 1\r\n", encoding, port=2)
    assert (config.job_root("ann", "/home/ann"), config.server.port) == (tmp_path / "état/jobs", 2)


def test_at_a_site_each_account_has_its_own_job_directory(load):
    def root(line):
        config = load(f"{line}\n[backends.local]", service_user="besgate")
        return str(config.job_root("ann", "/home/ann"))

    assert root("") == "/home/ann/.besgate/jobs"
    assert root("jobs.directory = '/scratch/{account}/jobs'") == "/scratch/ann/jobs"
    with pytest.raises(ConfigError, match="each account needs its own"):
        root("jobs.directory = '/shared/jobs'")


def test_serve_refuses_a_mistake_before_it_makes_any_state(tmp_path):
    (tmp_path / "c.toml").write_text("jobs.state_model = 'smao'")
    arguments = "serve", "--config", tmp_path / "c.toml", "--state", tmp_path / "s", "--port", 0
    refused = run_cli(*arguments, environment=isolated_environment(tmp_path))
    assert (refused.returncode, "did you mean 'smoa'" in refused.stderr) == (1, True)
    assert not (tmp_path / "s").exists()


def test_a_port_that_is_taken(service, tmp_path):
    refused = service.cli("serve", "--state", tmp_path, "--port", service.port)
    assert f"port {service.port}: Address already in use" in refused.stderr


def test_the_public_url_is_the_one_in_replies(start_service):
    service = start_service({"server": {"url": "https://hpc.example.org/gate/"}})
    assert 'location="https://hpc.example.org/gate/bes"' in service.http("GET", "/bes?wsdl").text


def test_units():
    times = {"90": 90, "1h30m": 5400, "1.5 h": 5400, "30d": 2592000, "2-01:00:05": 176405}
    assert {text: parse_duration(text) for text in times} == times
    sizes = {"100B": 100, "512m": 2**29, "4 GiB": 2**32, "0.5K": 512}
    assert {text: parse_size(text) for text in sizes} == sizes


def test_a_job_directory_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "c.toml").write_text("jobs.directory = 'c.toml'")
    arguments = "serve", "--config", tmp_path / "c.toml", "--port", 0
    assert (
        "jobs.directory" in run_cli(*arguments, environment=isolated_environment(tmp_path)).stderr
    )


def test_a_state_that_cannot_be_used_stops_the_start(tmp_path):
    (file := tmp_path / "file").touch()
    arguments = "serve", "--state", file / "state", "--port", 0
    said = run_cli(*arguments, environment=isolated_environment(tmp_path)).stderr
    assert f"cannot use {file}/state for the state: Not a directory" in said


@pytest.mark.parametrize(
    ("url", "has_password"),
    [
        ("postgresql://ann:secret@db/besgate", True),
        ("postgresql:///besgate?host=db&password=secret", True),
        ("postgresql://db/besgate?sslpassword=secret", True),
        ("postgresql://ann@db:5432/besgate?passfile=/etc/pgpass", False),
    ],
)
def test_a_password_in_the_databases_url_is_noticed(url, has_password):
    assert PostgresqlConfig(url=url).has_password is has_password
