"""The docs' examples run, what they name exists, and their tables are complete."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import attrs
import click
import pytest
from lxml import etree

from besgate import Job, Limits, Outcome, Resources
from besgate.builtin.jsdl_sweep import besgate_sweep
from besgate.cli import besgate
from besgate.config import Config, load_config
from besgate.fronts.rest import OPERATIONS
from besgate.jsdl import read_description
from besgate.model import (
    InvalidRequest,
    Phase,
    Staging,
    StagingCredential,
    State,
    UnsupportedFeature,
)
from support import ROOT, missing, sh, shared
from support.docs import PAGES, anchors, blocks, prose, text
from support.service import isolated_environment, run_cli
from support.soap import NAMESPACES

# What the shell examples take to be their reader's.
READERS_FILES = {
    "align": "#!/bin/sh\ncat reads.fq",
    "analyse": "#!/bin/sh\nmkdir results && cp $1 results/",
    "data.csv": "a,b\n",
    "genome/chr1": "GATTACA\n",
    "job.sh": '#!/bin/sh\necho "$@"',
    "merge": "#!/bin/sh\ncat prepared step-* >merged",
    "prepare": "#!/bin/sh\necho prepared >prepared",
    "reads.fq": "@read\n",
    "solve": "#!/bin/sh\necho solved",
    "step": "#!/bin/sh\necho $1 >step-$1",
    "train.py": "",
    "venv/bin/activate": "export GENOME=hg38",
}
# A block with one of these installs, serves, or is itself a job.
NOT_RUN = re.compile(r"(?m)^(make |pip |besgate serve|#!)")


def newest(service):
    return next((job.id for job in service.client.jobs()), 0)


@pytest.mark.parametrize(
    ("page", "then", "printed"),
    [
        ("README.md", "cat results/data.csv step-2", r"hello\n.*Hello from .*a,b\n2\n"),
        ("docs/api.md", "", r'.*"id": ?\d+'),
        ("docs/cli.md", "", r'hello\n.*solved\n.*"exit_code": 0'),
        ("docs/control.md", "", r".*Held"),
        ("docs/filters.md", "", r'\{"jobs":.*\n"project",'),
        ("docs/scripts.md", "ls logs", r".*-\d+\.txt"),
        ("docs/staging.md", "cat results/data.csv", r".*a,b\n"),
        ("docs/workflows.md", "cat merged", r".*event: end.*prepared\n1\n2\n"),
    ],
    ids=["readme", "api", "cli", "control", "filters", "scripts", "staging", "workflows"],
)
def test_shell_examples(service, tmp_path, page, then, printed):
    """Every command and every job succeeds. `then` shows what the jobs have left."""
    script = "".join(block for block in blocks(page, "sh") if not NOT_RUN.search(block))
    if "curl" in script and not shutil.which("curl"):
        missing("curl")
    for name, content in READERS_FILES.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    before = service.run(sh("true")).id
    for theirs, ours in {
        "1..1000": "1..2",
        "jobs=7": f"jobs={before}",
        "/data/run7": str(tmp_path),
        "--to data": f"--to {service.root}/data",  # and not in the developer's home
        "--link data": f"--link {service.root}/data",
        "curl ": "curl --fail --noproxy '*' ",
    }.items():
        script = script.replace(theirs, ours)

    def run(commands):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        ran = subprocess.run(
            ["bash", "-ec", commands],
            env=service.client_environment | {"PATH": path},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    output = run(script)
    for job_id in range(before + 1, newest(service) + 1):
        job = service.client.wait(job_id, 60)
        assert job.outcome == "succeeded", job
    assert re.match(printed, output + run(then), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "Finished 0"),
        ("docs/api.md", r"succeeded hello\s+([012] ){3}\nsucceeded"),
        ("docs/soap.md", "Pending|Running|Finished"),
    ],
)
def test_python_examples(service, page, printed):
    example = "".join(blocks(page, "python"))
    environment = service.client_environment | {"no_proxy": "127.0.0.1"}
    ran = subprocess.run(
        [sys.executable, "-c", example], env=environment, capture_output=True, text=True
    )
    assert re.match(printed, ran.stdout), ran.stderr


def test_the_examples_of_plugins():
    plugin = {}
    exec("".join(blocks("docs/plugins.md", "python")), plugin)
    job, slurm = Job("true", resources=Resources(gpus_per_node=1)), SimpleNamespace(driver="slurm")
    assert plugin["besgate_jsdl_filter"](job, slurm).options == {"partition": "gpu"}
    (model,) = plugin["besgate_state_models"]()
    states = [model.status(phase, State.PENDING).state for phase in (Phase.QUEUED, Phase.EXECUTING)]
    assert states == [State.PENDING, State.RUNNING]


def test_the_three_spellings_are_one_job(service):
    (command,), (twin,), (jsdl,) = (blocks("docs/jobs.md", kind) for kind in ("sh", "json", "xml"))
    job_id = int(service.cli_on("laptop", *command.split()[1:]).stdout)
    from_flags = service.client.description(job_id)
    assert from_flags == read_description(twin.encode()).job == read_description(jsdl.encode()).job
    assert service.client.wait(job_id, 60).outcome == "succeeded"


def test_the_json_examples_are_jobs():
    examples = [block for page in PAGES for block in blocks(page, "json")]
    jobs = [example for example in examples if "executable" in json.loads(example)]
    assert len(jobs) > 4
    assert {read_description(job.encode()).is_jsdl for job in jobs} == {False}


def test_the_vendor_guide_quotes_the_example():
    example = ROOT / "examples/besgate-spooler"
    source = "".join(p.read_text() for p in (*example.rglob("*.py"), example / "pyproject.toml"))
    quoted = [*blocks("docs/vendors.md", "python"), *blocks("docs/vendors.md", "toml")]
    assert len(quoted) > 3
    # ruff lays a quoted method out as a function.
    source = " ".join(source.split())
    assert [block for block in quoted if " ".join(block.split()) not in source] == []


def command_lines(page):
    """The words after each `besgate`, in shell blocks and within sentences."""
    spans = re.findall(r"`(besgate\s[^`]+)`", prose(page))
    shell = "".join(blocks(page, "sh|console"))
    starts = r"(?m)(?:^|^\$ |\$\()(besgate (?:[^\n)>]|\n +(?=\[))+)"
    for line in (*spans, *re.findall(starts, shell)):
        yield [word.strip("[].") for word in shlex.split(line, comments=True)[1:]]


def unknown_words(words):
    context = click.Context(besgate, resilient_parsing=True)
    for word in words[: words.index("--") if "--" in words else None]:
        command = context.command
        if word.startswith("-") and word != "-":
            flags = (p.opts + p.secondary_opts for p in command.get_params(context))
            if not any(word.partition("=")[0] in spellings for spellings in flags):
                yield word
        elif word == "COMMAND":
            return
        elif isinstance(command, click.Group) and not word.isupper():
            if not (inner := command.get_command(context, word)):
                yield word
                return
            context = click.Context(inner, context, resilient_parsing=True)


@pytest.mark.all_plugins
def test_every_command_and_flag_that_is_shown_exists(every_plugin):
    assert list(unknown_words(["files", "put", "--to", "x", "--from", "--", "-x"])) == ["--from"]
    shown = [(page, words) for page in PAGES for words in command_lines(page)]
    assert len(shown) > 100
    assert [(page, words) for page, words in shown if any(unknown_words(words))] == []


@pytest.mark.all_plugins
def test_the_plugins_python_examples_import_what_exists(every_plugin):
    examples = "".join(b for p in PAGES if p.startswith("plugins/") for b in blocks(p, "python"))
    module, imported = ast.parse(examples), {}
    module.body = [line for line in module.body if isinstance(line, ast.ImportFrom)]
    exec(ast.unparse(module), imported)
    assert callable(imported["verify"])


@pytest.mark.all_plugins
def test_the_script_with_a_warning_asks_for_one(every_plugin, tmp_path):
    (script,) = (block for block in blocks("docs/scripts.md", "sh") if block.startswith("#!"))
    checked = run_cli(
        "check", "--json", "-", input=script, environment=isolated_environment(tmp_path)
    )
    job = json.loads(checked.stdout)
    assert (job["native"], job["rerunnable"]) == ({"slurm": {"signal": "B:USR1@300"}}, True)


def settings(page):
    """Its TOML, except for a package's file or a client's."""
    return [b for b in blocks(page, "toml") if not re.search(r"\[(project|services)\.", b)]


@pytest.mark.all_plugins
@pytest.mark.parametrize(
    "page", [p for p in PAGES if not p.startswith("examples/") and settings(p)]
)
def test_the_examples_of_configuration_load(every_plugin, tmp_path, page):
    for example in settings(page):
        (tmp_path / "c.toml").write_text(example)
        assert load_config(tmp_path / "c.toml").open_hooks()


def names(*classes):
    return [field.name for cls in classes for field in attrs.fields(cls)]


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("jobs", [*names(Job, Resources, Limits), *Outcome]),
        (
            "filters",
            [
                term.name
                for term in Config().open_hooks().filter_terms
                if term.__module__.startswith("besgate.")
            ],
        ),
        ("staging", names(Staging, StagingCredential)),
        ("api", [f"{each.method} {each.full_path}" for each in OPERATIONS if each.path[0] != "/"]),
    ],
    ids=["jobs", "filters", "staging", "api"],
)
def test_everything_is_documented(page, words):
    written = text(f"docs/{page}.md")
    assert [word for word in words if f"`{word}`" not in written] == []


def elements_of(schema):
    return set(etree.parse(schema).xpath("//*[local-name() = 'element'][not(@abstract)]/@name"))


def test_every_element_of_jsdl_is_documented():
    schemas = ("jsdl", "jsdl-posix", "jsdl-hpcpa", "sweep", "sweep-functions", "file-sweep")
    official = {name for s in schemas for name in elements_of(shared(f"standards/xsd/{s}.xsd"))}
    assert official - set(re.findall(r"`(\w+)`", text("docs/jsdl.md"))) == set()
    pages = "".join(text(f"docs/{page}.md") for page in ("jobs", "staging"))
    assert elements_of(ROOT / "schemas/besgate-jsdl.xsd") - set(re.findall(r"\w+", pages)) == set()


def test_the_table_of_jsdl_is_what_the_reader_does():
    rows = re.findall(r"(?m)^\| `(\w+)` \|(.*)\|(.*)\|$", text("docs/jsdl.md"))
    said = {
        (parent, name): is_refused
        for parent, *cells in rows
        for is_refused, cell in zip((False, True), cells, strict=True)
        for name in re.findall(r"`(\w+)`", cell)
    }
    parents = {name: parent for parent, name in said}
    namespaces = {
        "POSIXApplication": NAMESPACES["posix"],
        "HPCProfileApplication": NAMESPACES["hpcpa"],
        "SPMDApplication": "http://schemas.ogf.org/jsdl/2007/02/jsdl-spmd",
        "Sweep": "http://schemas.ogf.org/jsdl/2009/03/sweep",
        "Credential": "http://schemas.ogf.org/hpcp/2007/11/ac",
    }
    # Enough for the reader to get to the end, and say what it has refused.
    needed = {
        "JobDescription": "<DataStaging><FileName>f</FileName></DataStaging>",
        "DataStaging": "<FileName>f</FileName>",
    }

    def is_refused(parent, name):
        document, outer = "", name
        while outer:
            xmlns = f"xmlns='{namespaces[outer]}'" if outer in namespaces else ""
            if outer == "JobDefinition":
                xmlns = f"xmlns='{NAMESPACES['jsdl']}'"
            document = f"<{outer} {xmlns} name='TMP'>{document}{needed.get(outer, '')}</{outer}>"
            outer = parent if outer == name else parents.get(outer)
        try:
            refusal = read_description(document.encode(), sweep_of=besgate_sweep).refusal
        except UnsupportedFeature as error:
            refusal = error
        except InvalidRequest:
            return False  # it is read, and cannot be empty
        return bool(refusal) and name in refusal.names

    assert len(said) > 70
    assert {pair: is_refused(*pair) for pair in said} == said


def test_links():
    links = [
        (page, *link.partition("#")[::2])
        for page in PAGES
        for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page))
    ]

    def leads_somewhere(page, path, anchor):
        target = (ROOT / page).parent / path if path else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert len(links) > 100
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_links_every_page():
    pages = [page for page in PAGES if page.startswith("docs/")]
    assert [page for page in pages if f"({page}" not in text("README.md")] == []


def test_every_test_that_is_named_exists():
    named = [pair for page in PAGES for pair in re.findall(r"([\w/-]+\.py)::(\w+)", text(page))]
    assert len(named) > 30
    assert [(file, name) for file, name in named if f"def {name}(" not in text(file)] == []
