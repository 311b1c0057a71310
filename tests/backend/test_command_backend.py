"""What a vendor's backend gets without writing it."""

import pytest

from besgate import Job, Resources
from besgate.admin.preview import preview
from besgate.backend import CommandBackend, CommandSettings
from besgate.builtin.local.backend import LocalBackend
from besgate.cli.origin import JobOrigin


@pytest.mark.parametrize(
    ("attributes", "inherited"), [({}, set()), ({"inherited_variables": "WANT.*"}, {"WANTED"})]
)
def test_commands_inherit_only_what_the_backend_names(monkeypatch, attributes, inherited):
    monkeypatch.setenv("SECRET", "1")
    monkeypatch.setenv("WANTED", "1")
    kind = type("Bare", (CommandBackend,), attributes)
    kind.__abstractmethods__ = frozenset()
    printed = kind(CommandSettings(environment={"GIVEN": "1"})).ask("env")
    names = {line.partition("=")[0] for line in printed.splitlines()}
    assert names == {"PATH", "LC_ALL", "GIVEN", *inherited}


def test_check_shows_the_options_if_there_is_no_preview(monkeypatch):
    monkeypatch.delattr(LocalBackend, "preview")
    job = Job("true", resources=Resources(wall_time=60))
    shown = preview(job, JobOrigin(None, is_document=True), None, None, None)
    assert "would submit the script, with these options\nwall_time=60" in shown
