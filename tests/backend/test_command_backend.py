"""What a vendor's backend gets without writing it."""

import pytest

from besgate import Job, Resources
from besgate.admin.preview import preview
from besgate.backend import BackendError, CommandBackend, CommandSettings, Handle, Report
from besgate.builtin.local.backend import LocalBackend
from besgate.cli.origin import JobOrigin
from besgate.model import Phase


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


def test_every_cancel_command_runs_before_a_complaint_is_raised(tmp_path):
    phases = {"1": Phase.QUEUED, "2": Phase.EXECUTING, "3": Phase.DONE, "4": Phase.EXECUTING}

    class TwoCommands(CommandBackend):
        submit_one = nodes = queues = None

        def find(self, handles):
            return [Report(tag=f"t{n}", native_id=n, phase=phase) for n, phase in phases.items()]

        def cancel_commands(self, jobs):
            for job in jobs:
                yield "rm" if job.phase is Phase.QUEUED else "touch", f"{tmp_path}/{job.native_id}"

    tags = {"1": "t1", "2": "t2", "3": "t3", "4": "earlier"}
    handles = [Handle(tag=t, native_id=n, account="a", directory=tmp_path) for n, t in tags.items()]
    with pytest.raises(BackendError, match="rm: cannot remove"):
        TwoCommands(CommandSettings()).cancel(handles)
    assert [path.name for path in tmp_path.iterdir()] == ["2"]
