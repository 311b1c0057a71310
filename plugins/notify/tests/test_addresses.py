"""A name on the allow-list does not open the address that it resolves to."""

from besgate_notify import Subscriptions
from support import eventually, servers, sh


def test_no_webhook_goes_to_a_loopback_address_that_is_not_listed(start_service):
    with servers.scripted("127.0.0.2") as receiver:
        url = f"http://127.2:{receiver.server_port}/in"  # a name to all but the resolver
        service = start_service({"plugins.notify": {"allow": [url]}})
        hooks = Subscriptions(service.client)
        hooks.add(url, service.run(sh("true")).id)
        error = eventually(lambda: hooks.list()[0].last_error)
    assert ("127.0.0.2 is a loopback address" in error, receiver.connections) == (True, 0)
