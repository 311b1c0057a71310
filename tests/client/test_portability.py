"""The client and the CLI where there is no Unix, and none of the server's dependencies.

With WINDOWS_PYTHON, such as `wine python.exe`, these tests use that Python, in which besgate must
be installed. Otherwise they use ours, with what Windows lacks taken away.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from importlib.metadata import distribution

import pytest

from support import ROOT, not_unix, sh
from support.service import isolated_environment

WINDOWS = shlex.split(os.environ.get("WINDOWS_PYTHON", ""))
PYTHON = WINDOWS or [sys.executable, "-P", not_unix.__file__]
AS_ON = "from besgate import cli, client; client.portability.SYSTEM = {!r}; cli.main()".format


@pytest.fixture
def python(service, tmp_path):
    def run(*arguments, code=0, environment=service.client_environment):
        command = [*PYTHON, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True
        )
        assert (done.returncode, b"Traceback" in done.stderr) == (code, False), done.stderr
        return (done.stderr if code else done.stdout).decode(errors="replace")

    return run


@pytest.fixture
def besgate(python):
    return lambda *arguments, **options: python("-m", "besgate", *arguments, **options)


def test_every_module_imports_and_the_servers_do_not(python):
    files = [
        file.relative_to(ROOT / "core").with_suffix("")
        for package in ("client", "cli", "model")
        for file in (ROOT / "core/besgate" / package).rglob("*.py")
    ]
    modules = {".".join(file.parts).removesuffix(".__init__") for file in files}
    program = """if True:
        import importlib, sys
        for name in sys.argv[1:]:
            try:
                importlib.import_module(name)
            except (ImportError, AttributeError) as error:
                print(name)
    """
    assert {"besgate.client.executor", "besgate.cli"} < modules
    unfit = ["besgate.jsdl", "besgate.process.login"]  # for lxml, and for pwd
    assert python("-c", program, *sorted(modules), *unfit).split() == unfit


def test_the_client(python):
    program = """if True:
        import asyncio, pathlib, besgate
        pathlib.Path("in/deep").mkdir(parents=True)
        pathlib.Path("in/deep/data").write_bytes(b"a\\r\\nb\\n")
        async def main():
            executor = besgate.Executor()
            job = besgate.Job("cp", ["-r", "in", "out"], await_uploads=True)
            future, client = executor.submit(job), executor.client
            print(*client.put(future.id, "in"))
            client.start(future.id)
            print((await future).outcome)
            print(client.fetch(future.id, "out", "back")[0].read_bytes())
        asyncio.run(main())
    """
    assert python("-c", program).split() == ["in/deep/data", "succeeded", r"b'a\r\nb\n'"]


def test_a_round_trip_keeps_bytes_words_and_programs(besgate, tmp_path):
    (tmp_path / "data").write_bytes(content := "é\r\n\x1a\n".encode())
    (tmp_path / "work").write_text('#!/bin/sh\nmkdir out; cat data >out/é; cat data; echo "$@"\n')
    (tmp_path / "work").chmod(0o755)
    words = "~", "$PATH", "*"
    printed = besgate("run", "--in", "data", "--out", "out", "--", "./work", *words)
    assert printed == f"{content.decode()}{' '.join(words)}\n"
    assert (tmp_path / "out/é").read_bytes() == content


def test_the_everyday_commands(besgate):
    job = besgate("submit", "--hold", "--name", "größe ✓", "--", "true").strip()
    assert json.loads(besgate("status", "--json", job))["name"] == "größe ✓"
    assert re.search(rf"^{job} +gr.*Held", besgate("list", "-n", 5), re.MULTILINE)
    assert "Cancelled" in besgate("cancel", job)


def test_what_needs_the_server_says_so(python, besgate, tmp_path):
    names = [e.name for e in distribution("besgate").entry_points.select(group="besgate.commands")]
    listed = besgate("--help")
    assert re.findall(r"^  ([\w-]+) +Only on Linux", listed, re.MULTILINE) == sorted(names)
    program = """if True:
        import sys, besgate.cli
        sys.stderr = sys.stdout
        for name in sys.argv[1:]:
            sys.argv[1:] = name, "x", "--state", "y"
            try:
                besgate.cli.main()
            except SystemExit as end:
                print(end.code)
    """
    said = python("-c", program, *names)
    assert re.findall(r"`besgate ([\w-]+)` needs Linux.*\n1\b", said) == names
    alone = {"environment": isolated_environment(tmp_path), "code": 125}
    assert "no service is configured" in besgate("run", "--", "true", **alone)


@pytest.mark.parametrize("system", ["win32", "darwin"][: 1 if WINDOWS else 2])
def test_a_name_that_cannot_be_kept_costs_only_that_file(service, python, tmp_path, system):
    odd = ["NUL", "con.txt", "at 12:00", "a:b", "dot.", "why?", r"..\up", "sub./file"]
    job = service.run(sh('mkdir sub.; for n; do echo "$n" >"$n"; done', *odd, "A", "a", "console"))
    said = python("-c", AS_ON(system), "fetch", job.id, code=1)
    refused = odd if system == "win32" else []
    assert [name for name in odd if repr(name) in said] == refused
    assert "'a' would replace 'A'" in said
    kept = {file.read_text().strip() for file in tmp_path.rglob("*") if file.is_file()}
    assert kept == {"A", "console", *odd} - {*refused}


def test_from_windows_a_script_is_sent_as_executable(service, python, tmp_path):
    (tmp_path / "script").write_text("#!/bin/sh\n")
    (tmp_path / "data").write_text("# of things\n")
    job = service.client.submit(sh("true", await_uploads=True))
    python("-c", AS_ON("win32"), "put", job.id, "script", "data", "--start")
    assert [file.path for file in service.client.files(job.id) if file.executable] == ["script"]


def test_the_source_can_be_checked_out_on_windows():
    folders = "benchmarks", "core", "docs", "examples", "plugins", "schemas", "tests"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    paths = [str(file.relative_to(ROOT)) for file in files if ".snakemake" not in file.parts]
    unfit = r'[<>:"|?*\\]|[. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)([./]|$)|.{150}'
    assert [path for path in paths if re.search(unfit, path, re.IGNORECASE)] == []
    assert [path for path in paths if (ROOT / path).is_symlink()] == []
    assert max(Counter(map(str.lower, paths)).values()) == 1
