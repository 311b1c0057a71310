"""Members of a sweep leave one another's files alone."""

import pytest

from besgate import Job, Staging
from besgate.model import InvalidRequest
from service.test_sweeps import node, sweep, values
from support import sh
from support import soap as documents

TWO = {"i": "1..2"}
AT_HOME = {"working_directory": "~"}


def sent(file, target, **more):
    return {"staging": [Staging(file, target=target, **more)]}


@pytest.mark.parametrize(
    "fields",
    [
        AT_HOME | {"stdout": "o"},
        {"stderr": "/tmp/e"},
        {"stdout": "../../o"},
        {"stdout": "/tmp/{i}/../o"},
        AT_HOME | {"stdout": "{i}", "stderr": "2"},
        AT_HOME | {"stdout": "o{i}", "sweep": TWO | {"j": "1..2"}},
        AT_HOME | {"stdout": "{i}{j}", "sweep": {"i": [1, 11], "j": [1, 11]}},
        AT_HOME | {"stdout": "${node}-${name}", "patterns": ["stdout"]},
        {"stdout": "/tmp/o${if_directory}/${native_id}${end_if}", "patterns": ["stdout"]},
        AT_HOME | {"staging": [Staging("in", source="file:///data/{i}")]},
        AT_HOME | {"staging": [Staging("in", source="file:///data", creation="append")]},
        AT_HOME | {"staging": [Staging("in", source="file:///data", delete=True)]},
        sent("o", "file:///tmp/{v}") | {"sweep": {"v": ["a/fine", "a"]}},
        sent("o", "https://h/{v}") | {"sweep": {"v": ["a", "a/fine"]}},
        sent("o", "file:///tmp/o"),
        sent("o{i}", "https://u:hush@h/o?hush"),
        sent("{i}/o", "file:///tmp/"),
        sent(".", "file:///tmp/all/"),
        sent("o", "file:///tmp/o", creation="append"),
    ],
)
def test_members_that_would_write_to_one_file_are_refused(service, fields):
    with pytest.raises(InvalidRequest, match="would overwrite each other's") as refusal:
        service.client.submit(Job("true", hold=True, **{"sweep": TWO} | fields))
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "fields",
    [
        {"stdout": "o", "stderr": "o"},
        {"stdout": "/dev/null", "stderr": "/dev/stdout"},
        AT_HOME | {"stdout": "o{i}", "stderr": "o{i}"},
        AT_HOME | {"stdout": "o", "append_output": True},
        AT_HOME | {"stdout": "${i}", "stderr": "${native_id}", "patterns": ["stdout", "stderr"]},
        AT_HOME | {"staging": [Staging("in", source="file:///data")]},
        sent("o", "file:///tmp/{i}/"),
        sent("o", "file:///tmp/o", creation="append") | {"max_concurrent": 1},
    ],
)
def test_members_that_keep_apart_are_accepted(service, fields):
    whole = service.client.submit(Job("true", hold=True, sweep=TWO, **fields))
    assert len(service.client.cancel(whole.id).member_ids) == 2


def test_a_jsdl_sweep_and_the_check_command_are_refused_alike(service, soap):
    program = "<posix:Argument>a</posix:Argument><posix:Output>/tmp/o</posix:Output>"
    end, own = "</jsdl:JobDefinition>", sweep(node("//p:Argument") + values(1, 2))
    reply = soap.create(documents.jsdl(program).replace(end, own + end))
    assert reply.faults == ["InvalidRequestMessageFault"]
    assert "members 1 and 2 of the sweep would overwrite" in reply.message
    flags = "--backend", "local", "--sweep", "i=1..2", "--chdir", "~", "--stdout", "o"
    assert "would overwrite" in service.cli("check", *flags, "--", "true").stderr


@pytest.mark.all_plugins
def test_only_a_scripts_own_array_may_share_its_output(service, every_plugin, tmp_path):
    def script(array, **fields):
        text = f"#!/bin/sh\n#SBATCH -o {tmp_path}/out {array}\necho one\n"
        return Job(script=text, **fields)

    assert service.run(script("--array=1-2")).outcome == "succeeded"
    with pytest.raises(InvalidRequest, match="would overwrite"):
        service.client.submit(script("", sweep=TWO))
    with pytest.raises(InvalidRequest, match="would overwrite"):
        service.client.submit(script("--array=1-2", **sent("o", f"file://{tmp_path}/o")))


def test_directories_that_are_sent_to_one_folder_keep_their_names(service, tmp_path):
    staging = [Staging(name, target=f"file://{tmp_path}/") for name in ("d{i}", "f{i}")]
    ended = service.run(sh("mkdir d$i; echo $i | tee f$i >d$i/o", sweep=TWO, staging=staging))
    assert ended.outcome == "succeeded"
    assert [(tmp_path / n).read_text()[0] for n in ("d1/o", "d2/o", "f1", "f2")] == [*"1212"]


def test_a_fetch_beside_an_earlier_one_mixes_no_samples(service, tmp_path):
    def fetched(job):
        ended = service.run(job)
        assert service.cli("fetch", ended.id, "--to", tmp_path).returncode == 0
        return ended

    for each in (TWO, {"i": [50, 41]}, {"i": ["b", "../a"]}):
        fetched(sh('printf %s "$i" >o', sweep=each))
    twins = fetched(sh('printf %s "$i" >o', sweep={"i": ["x", "X"]})).member_ids
    assert {path.parent.name: path.read_text() for path in tmp_path.glob("*/o")} == {
        **{name: name for name in ("1", "2", "50", "41")},
        "i=b": "b",
        "i=..%2Fa": "../a",
        f"job-{twins[0]}": "x",
        f"job-{twins[1]}": "X",
    }
