import contextlib
import re
import subprocess

import pytest
import requests

from besgate.testing.service import BESGATE, ServiceProcess


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    process = ServiceProcess(tmp_path_factory.mktemp("page"), {"backends.local": {}})
    with contextlib.closing(process):
        yield process.start()


def visit(service, login, form=None, **headers):
    with requests.Session() as browser:
        browser.trust_env, browser.auth = False, login
        method = "POST" if form else "GET"
        return browser.request(method, f"{service.url}/page/", data=form, headers=headers)


def test_the_form_submits_one_job_and_only_its_owner_sees_it(service):
    admin = "admin", service.token
    key = re.search('name="key".*value="(.*)"', visit(service, admin).text)[1]
    for _ in range(2):
        page = visit(service, admin, {"command": "echo '<b>'", "key": key})
    (job,) = service.client.jobs()
    assert f"<td>{job.id}<td>echo &#x27;&lt;b&gt;&#x27;<td>" in page.text
    service.client.wait(job.id, 60)
    assert service.client.output(job.id) == b"<b>\n"

    add_bob = [*BESGATE, "user", "add", "bob", "--state", service.state]
    bob = subprocess.check_output(add_bob, env=service.environment, text=True).strip()
    page = visit(service, ("bob", bob))
    assert "Jobs of bob" in page.text
    assert "<td>" not in page.text


def test_it_needs_a_login_and_takes_no_form_from_another_site(service):
    assert "Basic" in visit(service, None).headers["www-authenticate"]
    admin = "admin", service.token
    assert visit(service, admin).ok
    forged = visit(service, admin, {"command": "true"}, **{"Sec-Fetch-Site": "cross-site"})
    assert forged.status_code == 401
