"""The distributions work when they are installed far from the checkout."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT, missing, not_unix
from support.service import isolated_environment

pytestmark = pytest.mark.packaging

PLUGINS = sorted(project.parent for project in ROOT.glob("plugins/*/pyproject.toml"))
SUBMITS = {"slurm": "sbatch", "condor": "condor_submit", "lsf": "bsub"} | dict.fromkeys(
    ("sge", "pbspro", "torque"), "qsub"
)
SCHEMAS = "from besgate.fronts.soap import wsdl; print(*wsdl.schemas())"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def from_wheels(folder):
    for project in (ROOT, *PLUGINS):
        uv("build", "--out-dir", folder, project)  # each wheel is built from its sdist
    return list(folder.glob("*.whl"))


def from_git(folder):
    """A repository of its own, so that what is tested is the working tree."""
    if not shutil.which("git"):
        missing("git")
    litter = shutil.ignore_patterns(".git", ".tox", ".venv", ".*_cache", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=litter)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run("git", *identity, *command, cwd=folder)
    url = f"git+{folder.as_uri()}"
    return [f"besgate @ {url}", f"besgate-slurm @ {url}#subdirectory=plugins/slurm"]


@pytest.mark.parametrize("source", [from_wheels, from_git])
def test_installed_outside_the_checkout(tmp_path, source):
    scripts = tmp_path / "venv/bin"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    requirements = source(tmp_path / "source")
    uv("pip", "install", "--python", scripts / "python", *requirements)
    shutil.rmtree(tmp_path / "source")
    elsewhere = {"cwd": tmp_path, "env": isolated_environment(tmp_path)}
    assert run(scripts / "besgate", "run", "--", "echo", "hello", **elsewhere) == "hello\n"
    listed = run(scripts / "besgate", "plugins", **elsewhere)
    installed = [plugin.name for plugin in PLUGINS] if source is from_wheels else ["slurm"]
    assert [name for name in installed if f"besgate-{name}" not in listed] == []
    for driver, command in (
        SUBMITS.items() if source is from_wheels else ()
    ):  # with no scheduler in reach
        check = scripts / "besgate", "check", ROOT / "examples/hello.jsdl", "--backend", driver
        assert f"would run\n{command} " in run(
            *check, cwd=tmp_path, env=elsewhere["env"] | {"PATH": ""}
        )
    assert "bes-factory.xsd" in run(scripts / "python", "-c", SCHEMAS, **elsewhere)


@pytest.mark.parametrize("platform", ["windows", "aarch64-apple-darwin", "x86_64-apple-darwin"])
def test_a_laptop_needs_only_wheels_and_none_of_the_servers(platform):
    options = (
        "--python-platform",
        platform,
        "--only-binary",
        ":all:",
        "--no-annotate",
        "--no-header",
    )
    pins = uv("pip", "compile", *options, ROOT / "pyproject.toml")
    names = {pin.partition("==")[0] for pin in pins.split()}
    assert {"attrs", "click"} < names
    assert {"lxml", "msgspec", "uvicorn"} < not_unix.server_only()
    assert not names & not_unix.server_only()
