"""Each member gets its sweep's uploads as it starts, for itself, and does not give them back."""

import os
from pathlib import Path

import pytest

from besgate.model import Job, Substitution
from support import eventually, sh


def started(service, job, uploads):
    whole = service.client.submit(job)
    service.client.put(whole.id, uploads, ".")
    return service.client.start(whole.id)


def test_a_member_changes_only_its_own_inputs_and_only_those_come_back(any_service, tmp_path):
    (data := tmp_path / "sent/my data").mkdir(parents=True)
    for name in ("changed", "disguised", ".kept"):
        (data / name).write_text("old")
    script = (
        "cd my*; cat changed disguised .kept; chmod u+w *; echo $i >>changed; "
        "touch -r disguised time; printf new >disguised; touch -r time disguised; rm time"
    )
    job = sh(script, await_uploads=True, sweep={"i": "1..2"}, max_concurrent=1)
    client, whole = any_service.client, started(any_service, job, data.parent)
    assert client.wait(whole.id, 120).outcome == "succeeded"
    assert [client.output(member) for member in whole.member_ids] == [b"oldoldold"] * 2

    back = tmp_path / "back"
    assert any_service.cli("fetch", whole.id, "--to", back).returncode == 0
    fetched = {str(p.relative_to(back)): p.read_text() for p in back.rglob("*") if p.is_file()}
    assert fetched == {
        **{f"{i}/my data/changed": f"old{i}\n" for i in (1, 2)},
        **{f"{i}/my data/disguised": "new" for i in (1, 2)},
    }
    own = Path(client.get(whole.member_ids[-1]).directory, "my data")
    eventually(lambda: sorted(path.name for path in own.iterdir()) == ["changed", "disguised"])


@pytest.mark.slurm
def test_members_cost_no_file_until_they_start(slurm_service, tmp_path):
    (tmp_path / "input").touch()
    job = sh("true", await_uploads=True, sweep={"i": "1..3"}, native={"slurm": {"hold": ""}})
    whole = started(slurm_service, job, tmp_path)
    for member in whole.member_ids:
        assert slurm_service.reach(member, "Held").native_id
    uploads = Path(whole.directory)
    assert list(uploads.parent.rglob("input")) == [uploads / "input"]
    slurm_service.client.cancel(whole.id)


def test_a_large_upload_is_linked_among_copies_and_substitutions(service, tmp_path):
    (data := tmp_path / "sent/data").mkdir(0o700, parents=True)
    (data / "small").write_text("small ")
    (data.parent / "step").write_text("#!/bin/sh\ncat data/small own/t; stat -c %h:%A data/l*\n")
    (data.parent / "own").mkdir()
    (data.parent / "own/t").write_text("N ")
    (data / "large").touch(0o600)
    os.truncate(data / "large", 64 * 2**20 + 1)
    job = Job(
        "./step",
        clean_environment=True,
        await_uploads=True,
        sweep={"i": [7]},
        substitutions=[Substitution("own/t", {"N": "{i}"})],
    )
    whole = service.client.wait(started(service, job, data.parent).id, 60)
    assert service.client.output(member := whole.member_ids[0]) == b"small 7 2:-r--------\n"
    assert [file.path for file in service.client.files(member)] == ["own/t"]
    service.client.purge(whole.id)


def test_only_an_upload_is_made_executable(service, tmp_path):
    (sent := tmp_path / "sent").mkdir()
    for file in (sent / "step", tmp_path / "outside"):
        file.write_text("#!/bin/sh\necho N")
    fields = {"clean_environment": True, "await_uploads": True, "sweep": {"i": [7]}}
    filled = Job("./step", substitutions=[Substitution("step", {"N": "{i}"})], **fields)
    outside = Job(f"{'../' * 20}{tmp_path}/outside", **fields)
    ended = [service.client.wait(started(service, job, sent).id, 60) for job in (filled, outside)]
    assert service.client.output(ended[0].member_ids[0]) == b"7\n"
    assert not (tmp_path / "outside").stat().st_mode & 0o100
