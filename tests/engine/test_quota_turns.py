"""At a quota or a licence that users share, none waits for another's backlog."""

from besgate import Client
from support import Gate, eventually, sh
from support.fixtures import LOCAL
from support.service import install_plugin

_TWO_AT_ONCE = """
class Two(ActivationFilter):
    active = 0
    def count(self, job):
        self.active += 1
    def obstacle(self, job):
        return "it waits for one of two" if self.active >= 2 else None

@hookimpl
def besgate_activation_filter():
    return Two()
"""


def test_a_free_place_goes_to_the_user_who_has_fewest(start_service, tmp_path, gate):
    service = start_service({"backends.local": LOCAL}, install_plugin(tmp_path, _TWO_AT_ONCE))
    short, other = Gate(tmp_path, "short"), Client(service.url, service.add_user("other"))
    service.client.submit(short.job())
    service.client.submit(gate.job(sweep={"i": "1..5"}))
    gate.wait_for_start()
    late = other.submit(sh("true"))
    eventually(lambda: other.get(late.id).reason == "it waits for one of two")
    short.open()
    assert other.wait(late.id, 30).outcome == "succeeded"
