"""A site's service does not outlive its launcher, or it would keep its successor out."""

import signal

import pytest
import requests

from besgate.testing.service import send_signal
from support import eventually
from support.site import ANN, running

pytestmark = pytest.mark.site


def test_the_service_stops_when_its_launcher_dies_with_a_request_unread():
    with running({"backends.local": {}}) as site:
        token, (front,) = site.add_user(ANN, account=ANN), site.descendants("serve")
        site.process.send_signal(signal.SIGSTOP)
        try:
            (session := requests.Session()).trust_env = False
            headers, job = {"Authorization": f"Bearer {token}"}, {"executable": "true"}
            with session, pytest.raises(requests.Timeout):
                session.post(f"{site.url}/api/v1/jobs", json=job, headers=headers, timeout=2)
            site.kill()
            eventually(lambda: not front.is_running(), 30)
        finally:
            site.kill()
            send_signal([front])
