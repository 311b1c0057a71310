"""What an account's login profile and groups do to its jobs."""

import attrs
import pytest

from besgate import Job
from besgate.model import Surroundings
from besgate.model.surroundings import pack_variables
from support.site import finish, home, running

pytestmark = pytest.mark.site

CY = "bg-cy"


@pytest.fixture(scope="module")
def site():
    with running({"backends.local": {"slots": 4}}) as site:
        yield site


@pytest.fixture
def profile():
    yield (file := home(CY) / ".bash_profile")
    file.unlink()


@pytest.mark.parametrize("shell", ["tcsh", "fish", "bash --norc"])
def test_a_profile_may_end_in_another_shell(site, profile, shell):
    profile.write_text(f"export FROM_PROFILE=$FROM_SHELL.\nset -- its own\nexec {shell}\n")
    job = Job("/bin/sh", ["-c", 'echo "$FROM_PROFILE"; cat; exit 3'])
    variables = pack_variables({"FROM_SHELL": "x", "HOME": str(home(CY)), "PATH": "/usr/bin"})
    after = attrs.evolve(
        job, surroundings=Surroundings(account=CY, variables=variables, login=True)
    )
    for each, printed in ((job, ".\n"), (after, "x.\n")):
        ended, output = finish(site.of(CY), each)
        assert (ended.exit_code, output) == (3, printed), ended.reason


def test_a_job_changes_to_its_submitters_group(site):
    shell = Surroundings(account="bg-ann", group="bg-lab", variables=pack_variables({"A": "1"}))
    job = Job("/bin/sh", ["-c", "/usr/bin/id -gn; echo $A"], surroundings=shell)
    assert finish(site.of("bg-ann"), job)[1] == "bg-lab\n1\n"
    outsider = attrs.evolve(job, surroundings=attrs.evolve(shell, account=CY))
    assert finish(site.of(CY), outsider)[0].outcome == "rejected"
