"""Real passwords of real accounts, through pam_unix, in a site's service."""

import subprocess
from pathlib import Path

import pytest

from besgate.model import NotAuthenticated
from support import sh
from support.fixtures import LOCAL
from support.service import BESGATE, isolated_environment
from support.site import ANN, BEN, directory, finish, running
from support.soap import Soap

pytestmark = pytest.mark.site

PASSWORD = "correct: hörse"


@pytest.fixture(scope="module")
def passwords():
    directory()
    rules = "auth required pam_unix.so nodelay nullok\naccount required pam_unix.so\n"
    Path("/etc/pam.d/besgate").write_text(rules)
    lines = "".join(f"{name}:{PASSWORD}\n" for name in (ANN, "bg-expired"))
    subprocess.run(["chpasswd"], input=lines.encode(), check=True)
    subprocess.run(["passwd", "--delete", "bg-shared"], check=True, capture_output=True)


@pytest.fixture(scope="module")
def site(passwords):
    with running({"backends.local": LOCAL, "server.authenticators": ["token", "pam"]}) as site:
        yield site


def test_a_password_runs_jobs_as_its_account(site):
    job, output = finish(site.client_for(PASSWORD, user=ANN), sh("id -un"))
    assert (job.owner, output) == (f"pam:{ANN}", f"{ANN}\n")
    assert Soap(site, ANN, PASSWORD).statuses(job.id).states == ["Finished"]


@pytest.mark.parametrize(
    ("user", "password"),
    [
        (ANN, "wrong"),
        (ANN, f"{PASSWORD}\0more"),
        (f"{ANN}\0more", PASSWORD),
        (BEN, PASSWORD),
        ("bg-shared", ""),
        ("bg-shared", "anything"),
        ("bg-expired", PASSWORD),
        ("hunter2", ANN),
    ],
    ids=repr,
)
def test_every_refusal_reads_the_same(site, user, password):
    with pytest.raises(NotAuthenticated, match=r"^the user name or password is not valid$"):
        site.client_for(password, user=user).info()


def test_only_real_accounts_names_are_logged(site):
    for user in (ANN, "hunter2"):
        with pytest.raises(NotAuthenticated):
            site.client_for("letmein", user=user).info()
    assert site.audit("failed login", account=ANN)
    kept = site.log + (site.state / "audit.log").read_text()
    assert [secret for secret in ("hunter2", "letmein", "correct") if secret in kept] == []


def test_login_asks_for_the_password(site, tmp_path):
    command = [*BESGATE, "login", site.url, "--user", ANN]
    options = {"capture_output": True, "text": True, "start_new_session": True}
    done = subprocess.run(
        command, env=isolated_environment(tmp_path), input=f"{PASSWORD}\n", **options
    )
    assert f"you are pam:{ANN}" in done.stderr


def test_passwords_are_off_until_configured(passwords):
    with running({"backends.local": LOCAL}) as site, pytest.raises(NotAuthenticated):
        site.client_for(PASSWORD, user=ANN).info()
