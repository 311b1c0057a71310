"""Application templates."""

import asyncio
import json
import signal

import pytest

from besgate import FileSystem, Job, Resources
from besgate.config import Config
from besgate.model import ConfigError, UnsupportedFeature
from besgate.service.submit.admission import Admission
from support import ROOT, eventually
from support.filters import admitted
from support.fixtures import LOCAL
from support.soap import XMLNS, Soap


def template(name, version="", program="", resources="", executable="/bin/echo"):
    version = version and f"<jsdl:ApplicationVersion>{version}</jsdl:ApplicationVersion>"
    executable = executable and f"<posix:Executable>{executable}</posix:Executable>"
    return f"""<jsdl:JobDefinition {XMLNS}><jsdl:JobDescription><jsdl:Application>
      <jsdl:ApplicationName>{name}</jsdl:ApplicationName>{version}
      <jsdl:Description>Runs
        {name}</jsdl:Description>
      <posix:POSIXApplication>{executable}{program}</posix:POSIXApplication>
    </jsdl:Application><jsdl:Resources>{resources}</jsdl:Resources>
    </jsdl:JobDescription></jsdl:JobDefinition>"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "templates").mkdir()
    for version in ("1.9", "1.10", "1.10-rc1"):
        text = template("say", version, f"<posix:Argument>{version}</posix:Argument>")
        (folder / f"say-{version}.jsdl").write_text(text)
    for litter in ("README", ".#say.jsdl", "say.jsdl~"):
        (folder / litter).write_text("not XML")
    return folder


def hooks(folder, **settings):
    return loaded({"templates": {"directory": str(folder), **settings}})


def loaded(plugins):
    config = Config(plugins=plugins)
    Admission(config, hooks := config.open_hooks(), lambda _: None)
    return hooks


@pytest.fixture
def site(folder, start_service):
    return start_service({"plugins.templates": {"directory": "templates"}, "backends.local": LOCAL})


@pytest.mark.parametrize(
    ("asked", "defaults", "chosen"),
    [(None, {}, "1.10"), (None, {"say": "1.9"}, "1.9"), ("1.10-rc1", {"say": "1.9"}, "1.10-rc1")],
)
def test_versions(folder, asked, defaults, chosen):
    job = admitted(
        hooks(folder, defaults=defaults), Job(application="say", application_version=asked)
    )
    assert (job.application_version, job.arguments) == (chosen, (chosen,))


@pytest.mark.parametrize(
    "names", [{"application": "other"}, {"application": "say", "application_version": "3"}]
)
def test_no_match_means_an_ordinary_job(folder, names):
    assert admitted(hooks(folder), Job("true", **names)) == Job("true", **names)


def test_precedence(folder):
    program = """<posix:Argument filesystemName="HOME">t</posix:Argument>
      <posix:Output>t.out</posix:Output><posix:WorkingDirectory>/t</posix:WorkingDirectory>
      <posix:Environment name="BOTH">t</posix:Environment><posix:UserName>t</posix:UserName>
      <posix:CoreDumpLimit>0</posix:CoreDumpLimit>"""
    resources = "<more:Tasks>1</more:Tasks><more:MemoryPerCPU>5</more:MemoryPerCPU>"
    (folder / "full.xml").write_text(template("full", "", program, resources))
    job = Job(
        "mine",
        ["u"],
        application="full",
        name="mine",
        **dict.fromkeys(("stdout", "stderr", "working_directory", "user"), "u"),
        environment={"BOTH": "u", "MINE": "u"},
        relative_to=dict.fromkeys(
            ("executable", "arguments.0", "environment.BOTH", "stderr"), "TMP"
        ),
        resources=Resources(tasks=2, project="u", cpus=2, memory=9),
    )
    made = admitted(hooks(folder), job)
    assert (made.executable, made.working_directory, made.user) == ("/bin/echo", "/t", "t")
    assert (made.stdout, made.stderr, made.name, made.limits.core_dump) == ("t.out", "u", "mine", 0)
    assert (made.arguments, made.environment) == (("t", "u"), {"BOTH": "t", "MINE": "u"})
    assert made.relative_to == {"arguments.0": "HOME", "arguments.1": "TMP", "stderr": "TMP"}
    assert made.resources == Resources(tasks=1, project="u", cpus=2, memory_per_cpu=5)


def test_discovery(site):
    assert [(t.version, t.default, t.description) for t in site.client.templates()] == [
        (version, version == "1.10", "Runs say") for version in ("1.9", "1.10-rc1", "1.10")
    ]
    listed = Soap(site).attributes().texts("//own:ApplicationsTemplates/jsdl:Application[1]/*")
    assert listed == ["say", "1.9", "Runs say"]
    assert len(json.loads(site.cli("templates", "--json").stdout)) == 3
    assert "1.10-rc1" in site.cli("templates").stdout


def test_use(site):
    soap = Soap(site)
    job_id = soap.create(
        template("say", "1.9", "<posix:Argument>u</posix:Argument>", executable="")
    ).job_id
    assert soap.documents(job_id).texts("//posix:POSIXApplication/*") == ["/bin/echo", "1.9", "u"]
    assert site.cli("run", "--app", "say", "--", "-n", "two words").stdout == "1.10 -n two words\n"
    assert site.cli("run", "--app", "say", "--app-version", "1.9").stdout == "1.9\n"
    assert "no template for 'sya'" in site.cli("run", "--app", "sya").stderr
    assert "'/bin/echo'" in site.cli("check", "--config", site.config, "--app", "say").stdout


def test_reload(site, folder):
    def reload(word):
        before = site.log.count(word)
        site.process.send_signal(signal.SIGHUP)
        eventually(lambda: site.log.count(word) > before)
        return {t.name for t in site.client.templates()}

    (folder / "new.jsdl").write_text(template("new"))
    (folder / "zzz.jsdl").write_text("<a>\n<b>")
    assert reload("zzz.jsdl") == {"say"}
    (folder / "zzz.jsdl").unlink()
    assert reload("reloaded") == {"say", "new"}


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("<a>\n<b></a>", 2),
        (template("x", resources="<jsdl:TotalCPUCount/>"), 6),
        (template("x", resources="<jsdl:IndividualCPUSpeed/>"), 6),
        (template("x", resources="<jsdl:FileSystem name='MOON'/>"), 6),
        (template("x", resources="<more:Queue>none on local</more:Queue>"), 6),
        (template(""), 1),
        (template("say", "1.9"), 2),
    ],
    ids=range(7),
)
def test_a_broken_template_names_its_file_and_line(folder, text, line):
    (folder / "wrong.jsdl").write_text(text)
    with pytest.raises(ConfigError, match=rf"wrong\.jsdl: .*line {line}\b"):
        hooks(folder)


@pytest.mark.parametrize(
    ("plugins", "said"),
    [
        ({"templates": {"directory": "/nonexistent"}}, "/nonexistent"),
        ({"templates": {"only": True}}, "needs a directory"),
        ({"templates": {"directry": "."}}, "did you mean 'directory'"),
        (
            {"templates": {"directory": ROOT / "examples/templates", "defaults": {"x": "1"}}},
            "no x 1",
        ),
        ({"template": {}}, "did you mean 'templates'"),
    ],
)
def test_settings_that_cannot_work(plugins, said):
    with pytest.raises(ConfigError, match=said):
        loaded(json.loads(json.dumps(plugins, default=str)))


def test_a_site_can_allow_templates_only(folder):
    (folder / "open.jsdl").write_text(template("open", executable=""))
    strict = hooks(folder, only=True)
    assert admitted(strict, Job("mine", application="say")).executable == "/bin/echo"
    assert admitted(strict, Job(script="#!/bin/sh", application="say")).script is None
    for job in (
        Job("mine"),
        Job(script="#!/bin/sh"),
        Job("mine", application="open"),
        Job(application="say", setup=["mine"]),
    ):
        with pytest.raises(UnsupportedFeature, match="only its templates"):
            admitted(strict, job)


def test_the_example():
    job = admitted(
        hooks(ROOT / "examples/templates"), Job(arguments=["a.txt"], application="count")
    )
    assert (job.executable, job.arguments) == ("wc", ("-l", "--", "a.txt"))


def test_the_highest_version(folder):
    rising = ["1.9", "1.10b1", "1.10-rc1", "1.10", "1.10a", "1.10.pl2", "1.10.1", "V2", "2023"]
    for version in reversed(rising):
        (folder / f"{version}.jsdl").write_text(template("x", version))
    listed = hooks(folder).operations
    (catalogue,) = (
        asyncio.run(operation.handler(None))
        for _, operation in listed
        if operation.name == "templates"
    )
    assert [t.version for t in catalogue.templates if t.name == "x"] == rising


def test_a_job_keeps_its_scratch_but_not_counts_that_contradict_the_templates(folder):
    cpus = "<jsdl:TotalCPUCount><jsdl:Exact>1</jsdl:Exact></jsdl:TotalCPUCount>"
    (folder / "x.jsdl").write_text(
        template("x", resources=f"<jsdl:FileSystem name='SCRATCH'/>{cpus}")
    )
    mine = [FileSystem("SCRATCH", unique_id="mine")]
    made = admitted(
        hooks(folder), Job(application="x", file_systems=mine, resources=Resources(tasks=2))
    )
    assert (list(made.file_systems), made.resources) == (mine, Resources(cpus=1))
