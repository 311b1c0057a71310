"""Scripts, patterns, warnings and directories, apart from any scheduler's directives."""

import codecs
import json
import sys
from pathlib import Path

import pytest

from besgate import Change, Job, Resources
from besgate.jsdl import read_description
from besgate.model import InvalidRequest, UnsupportedFeature
from support import Gate, eventually, lines, sh
from support.service import isolated_environment, run_cli

HELLO = '#!/bin/sh\n# a comment\necho "héllo $#"\n'


def script(text, *arguments, **fields):
    return Job(script=text, arguments=arguments, clean_environment=True, **fields)


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        (f"#!{sys.executable}\nimport sys\nprint(sys.argv[1:], \"'$x'\")", "['a b'] '$x'\n"),
        ("#! /usr/bin/env bash \necho ${BASH_VERSION:+bash} $1", "bash a b\n"),
        ("#!/bin/sh -e\necho one\nfalse\necho two\n", "one\n"),
        ("# no such line\necho ${BASH_VERSION:+bash}\n", "bash\n"),
        (f"#!/bin/sh\n#{'x' * 300_000}\ncat; echo long", "long\n"),
    ],
    ids=["python", "env", "option", "none", "long"],
)
def test_a_script_runs_by_its_first_line(service, text, printed):
    job = service.run(script(text, "a b"))
    assert (service.client.output(job.id).decode(), job.notices) == (printed, ())


def test_a_missing_interpreter_is_named(service):
    job = service.run(script("#!/no/such/shell\ntrue\n"))
    assert (job.outcome, job.exit_code) == ("start_failure", 127)
    assert "interpreter /no/such/shell" in job.reason


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (HELLO.replace("\n", "\r\n").encode(), "line ends"),
        (HELLO.replace("\n", "\r").encode(), "line ends"),
        (HELLO.replace("\n", "\r\n").encode("utf-16"), "line ends"),
        (codecs.BOM_UTF8 + HELLO.encode(), ""),
        (f"\n  {HELLO}".encode(), "blank space"),
    ],
    ids=["crlf", "cr", "utf-16", "bom", "padded"],
)
def test_a_script_as_editors_save_it(service, content, notice):
    job = service.run(content)
    assert service.client.output(job.id).decode() == "héllo 0\n"
    assert [notice in each for each in job.notices] == [True] * bool(notice)


def test_directives_that_no_plugin_reads_are_not_ignored(service):
    text = "#!/bin/sh\n#TODO -x later\n#COBALT -t 10\necho ran\n"
    with pytest.raises(UnsupportedFeature, match="line 3 of the script is a #COBALT directive"):
        service.client.submit(script(text))
    assert service.run(script(text, ignore_directives=True)).outcome == "succeeded"


def test_patterns(service, tmp_path):
    (tmp_path / "in-7").write_text("input\n")
    job = Job(
        "/bin/sh",
        ["-c", 'cat; echo "$WHERE $PLAIN"; echo err >&2'],
        name="it's $(x)",
        working_directory=str(tmp_path),
        environment={"N": "7", "WHERE": "${directory}/${N:3}$$", "PLAIN": "${id}"},
        stdin="in-${N}",
        stdout="logs/${name}/${id:9}-${native_id}",
        stderr="logs/${name}/${id:9}-${native_id}",
        patterns=["stdin", "stdout", "stderr", "environment.WHERE"],
    )
    ended = service.run(job)
    expected = f"input\n{tmp_path}/007$ ${{id}}\nerr\n"
    file = tmp_path / "logs" / job.name / f"{ended.id:09}-{ended.native_id}"
    assert service.client.output(ended.id).decode() == file.read_text() == expected
    assert service.client.output(ended.id, "stderr") == b""
    service.client.purge(ended.id)
    eventually(lambda: not list(service.state.glob(f"jobs/{ended.id}-*")))
    assert file.read_text() == expected


@pytest.mark.parametrize(("name", "file"), [("a dir", "a dir/in-1"), ("a file", "a file-1")])
def test_a_part_of_a_pattern_can_be_for_directories_only(service, tmp_path, name, file):
    (tmp_path / "a dir").mkdir()
    stdout = f"{tmp_path}/{name}${{if_directory}}/in${{end_if}}-1"
    service.run(sh("echo hi", stdout=stdout, patterns=["stdout"]))
    assert lines(tmp_path / file) == ["hi"]


@pytest.mark.parametrize(
    ("pattern", "files"),
    [("${id}_${i}", ["{}_1", "{}_2"]), ("${SWEEP}_${i}", ["{}_1", "{}_2"]), ("${id}", ["{}"])],
)
def test_a_file_named_by_an_id_never_replaces_an_earlier_one(service, tmp_path, pattern, files):
    fields = {"stdout": pattern, "stderr": pattern, "environment": {"SWEEP": "${id}"}}
    fields |= {"patterns": ["stdout", "stderr", "environment.SWEEP"], "sweep": {"i": [1, 2]}}
    job = service.client.submit(
        sh("echo new", working_directory=str(tmp_path), hold=True, **fields)
    )
    earlier = [name.format(job.id) + suffix for name in files for suffix in ("", ".2")]
    for name in earlier:
        (tmp_path / name).write_text("old\n")
    service.client.release(job.id)
    service.client.wait(job.id, 60)
    written = {f"{name.format(job.id)}.3": ["new"] * (2 // len(files)) for name in files}
    expected = {name: ["old"] for name in earlier} | written
    assert {file.name: lines(file) for file in tmp_path.iterdir()} == expected
    assert service.client.output(job.member_ids[1]).startswith(b"new\n")


@pytest.mark.parametrize(
    ("name", "files"), [("log", {"log": "new"}), (".", {"o{}": "old", "o{}.2": "new"})]
)
def test_an_id_that_is_for_directories_only_spares_no_other_file(service, tmp_path, name, files):
    fields = {"stdout": name + "${if_directory}/o${id}${end_if}", "patterns": ["stdout"]}
    job = service.client.submit(
        sh("echo new", working_directory=str(tmp_path), hold=True, **fields)
    )
    (tmp_path / min(files).format(job.id)).write_text("old\n")
    service.client.wait(service.client.release(job.id).id, 60)
    found = {file.name: file.read_text().strip() for file in tmp_path.iterdir()}
    assert found == {each.format(job.id): text for each, text in files.items()}


def test_members_in_several_directories_spare_the_files_of_each(service, tmp_path):
    fields = {"stdout": "${id}", "patterns": ["stdout"], "sweep": {"i": [1, 2]}, "hold": True}
    job = sh("echo new", working_directory=f"{tmp_path}/{{i}}", max_concurrent=1, **fields)
    job = service.client.submit(job)
    for directory in "12":
        (tmp_path / directory).mkdir()
    (tmp_path / f"2/{job.id}").write_text("old\n")
    service.client.wait(service.client.release(job.id).id, 60)
    names = f"1/{job.id}", f"2/{job.id}", f"2/{job.id}.2"
    assert [lines(tmp_path / name) for name in names] == [["new"], ["old"], ["new"]]


def test_a_sweeps_values_stay_text_in_a_pattern(service):
    job = sh("echo hi", stdout="{v}-${v}", patterns=["stdout"], sweep={"v": ["${HOME}$"]})
    member = service.client.get(service.run(job).id + 1)
    assert Path(member.directory, "${HOME}$-${HOME}$").read_text() == "hi\n"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stdout": "a$b", "patterns": ["stdout"]}, r"neither \$\{NAME\}"),
        ({"patterns": ["executable"]}, "no stream or variable executable"),
        ({"script": "#!/bin/sh"}, "not both"),
        ({"warning_signal": "KILL"}, "one of USR1"),
        ({"warning_signal": "usr2"}, "needs a warning_time"),
        ({"warning_time": 60}, "longer wall_time"),
        ({"warning_time": 60, "resources": Resources(wall_time=60)}, "longer wall_time"),
    ],
    ids=str,
)
def test_refusals(service, fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        service.client.submit(Job("true", **fields))


def test_output_can_be_appended(service, tmp_path):
    (log := tmp_path / "log").write_text("old\n")
    service.run(sh("echo new", stdout=str(log), append_output=True))
    assert lines(log) == ["old", "new"]


def test_the_warning_follows_a_change_of_the_wall_time(service, gate, tmp_path):
    """And a job that is never due leaves no timer behind, or it would not be seen to end."""
    trap = f"trap 'echo warned >>{tmp_path}/warnings' USR2"
    fields = {"warning_time": 600, "warning_signal": "SIGUSR2"}
    assert service.run(sh("true", resources=Resources(wall_time=9999), **fields)).exit_code == 0
    job = service.client.submit(gate.job(first=trap, resources=Resources(wall_time=9999), **fields))
    gate.wait_for_start()
    service.client.modify(
        service.reach(job.id, "Executing").id, Change(resources=Resources(wall_time=601))
    )
    eventually(lambda: lines(tmp_path / "warnings"))
    gate.open()
    assert service.client.wait(job.id, 60).outcome == "succeeded"
    assert lines(tmp_path / "warnings") == ["warned"]


@pytest.mark.parametrize(("rerunnable", "attempts"), [(False, 1), (True, 4)])
def test_only_a_rerunnable_job_can_ask_to_run_again_and_not_for_ever(service, rerunnable, attempts):
    job = service.run(sh("echo ran; exit 75", rerunnable=rerunnable))
    assert (job.outcome, job.exit_code, job.attempts) == ("exit_nonzero", 75, attempts)
    assert service.client.output(job.id) == b"ran\n" * attempts


def test_members_take_turns(start_service, tmp_path):
    service, gates = start_service(), [Gate(tmp_path, name) for name in "123456"]
    client = service.client
    sweep = client.submit(Gate(tmp_path, "{i}").job(sweep={"i": "1..6"}, max_concurrent=2))

    def waiting():
        return [n - sweep.id for n in sweep.member_ids if client.get(n).waits_for == ("turn",)]

    gates[1].wait_for_start()
    assert waiting() == [3, 4, 5, 6]
    client.wait(client.cancel(sweep.id + 3).id, 60)  # it had no turn to pass on
    assert waiting() == [4, 5, 6]
    service.kill()
    gates[1].open()
    service.start()
    gates[3].wait_for_start()
    assert waiting() == [5, 6]
    client.control("cancel", [sweep.id + 1, sweep.id + 5])
    gates[5].wait_for_start()
    for gate in gates:
        gate.open()
    assert client.wait(sweep.id, 60).members["Finished"] == 3
    assert [gate.starts for gate in gates[1:]] == [1, 0, 1, 0, 1]


def test_submit_sends_a_script_and_chdir_runs_it_where_the_data_is(service, tmp_path):
    (data := tmp_path / "my data").mkdir()
    (file := tmp_path / "job.sh").write_bytes(b'#!/bin/sh\r\necho "$1" >result\r\n')
    submitted = service.cli("submit", "--chdir", data, file, "--", "a b")
    file.unlink()
    job = service.client.wait(int(submitted.stdout), 60)
    assert (job.name, job.directory) == ("job.sh", str(data))
    assert "Windows line ends" in submitted.stderr
    assert "notices\n  the script's Windows line ends" in service.cli("status", job.id).stdout
    service.client.purge(job.id)
    eventually(lambda: not list(service.state.glob(f"jobs/{job.id}-*")))
    assert [(path.name, path.read_text()) for path in data.iterdir()] == [("result", "a b\n")]


def test_from_another_machine_a_relative_directory_starts_at_home(service, tmp_path):
    submitted = service.cli_on(
        "laptop", "submit", "--json", "--hold", "-D", "runs/7", "--", "true", cwd=tmp_path
    )
    assert json.loads(submitted.stdout)["directory"] == str(Path.home() / "runs/7")


def test_a_private_run_has_the_current_directory_and_environment(tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "mine").write_text(
        '#!/bin/bash\ngreet; echo "$PWD $ODD $FLAG ${LOCAL_JOB_ID#[1-9]*}"\n'
    )
    (tools / "mine").chmod(0o755)
    environment = isolated_environment(tmp_path) | {
        "PATH": f"{tools}:/usr/bin:/bin",
        "BASH_FUNC_greet%%": "() { echo hello; }",
        "ODD": "it's $(x)",
        "FLAG": "shell's",
        "LOCAL_JOB_ID": "of an enclosing job",
        "COLOUR": "\x1b[0m",
    }
    ran = run_cli("run", "-e", "FLAG=flag's", "--", "mine", environment=environment, cwd=tmp_path)
    assert ran.stdout.rstrip("0123456789\n") == f"hello\n{tmp_path} it's $(x) flag's ", ran.stderr


def test_a_private_run_keeps_what_only_a_sweeps_members_have(tmp_path):
    (tmp_path / "input").write_text("data")
    flags = "--sweep", "i=1,2", "--in", "input", "--out", "fetched"
    command = "sh", "-c", "echo $i | tee fetched >left"
    environment = isolated_environment(tmp_path)
    ran = run_cli("run", *flags, "--", *command, environment=environment, cwd=tmp_path)
    kept = Path(ran.stderr.rpartition("wrote are in ")[2].strip())
    left = {str(file.relative_to(kept)): file.read_text() for file in kept.glob("*/work/*")}
    assert left == {"1/work/left": "1\n", "2/work/left": "2\n"}, ran.stderr


@pytest.mark.parametrize("form", ["--json", "--jsdl"])
def test_check_prints_a_job_that_can_be_submitted(tmp_path, form):
    (tmp_path / "job.sh").write_text(HELLO)
    environment = isolated_environment(tmp_path)
    printed = run_cli("check", form, "-t", "5m", tmp_path / "job.sh", environment=environment)
    job = read_description(printed.stdout.encode())
    wanted = Job(script=HELLO, name="job.sh", resources=Resources(wall_time=300))
    assert job.job == wanted
