"""What commands do on a machine that shows signs of a site's service."""

import getpass
import re

import attrs
import pytest
from click.testing import CliRunner

from besgate import Client
from besgate.admin import backup_commands, user_commands
from besgate.admin import state as admin_state
from besgate.cli.commands import submit
from besgate.model import ConfigError, ServiceUnavailable
from besgate.model import own_files as locations
from besgate.process.login import Login
from support.service import isolated_environment


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", isolated_environment(tmp_path))
    monkeypatch.setattr(locations, "SITE_CONFIG", tmp_path / "etc/besgate.toml")
    monkeypatch.setattr(locations, "SITE_SOCKET", tmp_path / "run/besgate.sock")
    monkeypatch.setattr(admin_state, "SITE_STATE", tmp_path / "lib")
    locations.SITE_CONFIG.parent.mkdir()


@pytest.fixture
def as_root(monkeypatch):
    root = attrs.evolve(Login.current(), user="root")
    monkeypatch.setattr(Login, "current", lambda: root)


def invoke(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def add_observer(*options):
    return invoke(user_commands.user, "add", "prometheus", "--role", "observer", *options)


@pytest.mark.parametrize(("text", "state"), [("state = '../srv'", "etc/../srv"), ("", "lib")])
def test_root_works_on_the_state_of_the_sites_configuration(as_root, tmp_path, text, state):
    locations.SITE_CONFIG.write_text(text)
    assert add_observer().stderr == ""
    said = invoke(backup_commands.backup, tmp_path / "copy").stdout
    assert said == f"Backed up the state in {tmp_path / state} to {tmp_path / 'copy'}\n"
    assert not locations.default_state_directory().exists()


def test_root_is_refused_where_the_sites_state_cannot_be_found(as_root, tmp_path):
    assert "begins a new state" in add_observer().stderr
    locations.SITE_SOCKET.parent.mkdir()
    for attempt in (add_observer, lambda: invoke(backup_commands.backup, tmp_path / "copy")):
        with pytest.raises(ConfigError, match="give the --config"):
            attempt()
    assert add_observer("--state", tmp_path / "own").exit_code == 0


@pytest.mark.parametrize(("text", "is_a_site"), [("site.group = 'hpc'", True), ("", False)])
def test_a_site_is_known_before_its_first_start(as_root, tmp_path, text, is_a_site):
    (config := tmp_path / "c.toml").write_text(f"state = 'srv'\n{text}")
    added = invoke(user_commands.user, "add", getpass.getuser(), "--config", config)
    assert (added.exit_code, "warning" in added.stderr) == (0, not is_a_site)


@pytest.mark.parametrize(
    "leave_sign",
    [lambda: locations.SITE_CONFIG.touch(), lambda: locations.SITE_SOCKET.parent.mkdir()],
)
def test_a_user_is_told_that_the_sites_service_is_down(monkeypatch, leave_sign):
    def private_service(driver):
        raise LookupError(f"a private service on {driver}")

    monkeypatch.setattr(submit, "private_service", private_service)
    monkeypatch.setattr(submit.signal, "signal", lambda *_: None)
    leave_sign()
    with pytest.raises(ServiceUnavailable, match="service is down"):
        Client()
    refused = invoke(submit.run_command, "--", "id")
    assert refused.exit_code == 125
    assert re.search(r"service is down.*--backend", refused.stderr)
    with pytest.raises(LookupError, match="a private service on local"):
        invoke(submit.run_command, "--backend", "local", "--", "id")


def test_a_backup_says_as_whom_it_could_not_write(monkeypatch, tmp_path):
    add_observer("--state", state := tmp_path / "state")
    monkeypatch.setattr(admin_state, "become_owner_of", lambda _: True)
    monkeypatch.setattr("os.access", lambda path, _: path != tmp_path)
    with pytest.raises(ConfigError, match=f"as the service's account, .* write in {tmp_path};"):
        invoke(backup_commands.backup, tmp_path / "copy", "--state", state)
