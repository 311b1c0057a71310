"""Which addresses a webhook reaches, and which subscriptions a token does."""

from besgate import Job
from besgate_notify import Subscriptions
from support import ROOT, eventually, servers, sh


def test_no_webhook_goes_to_a_loopback_address_that_is_not_listed(start_service):
    with servers.scripted("127.0.0.2") as receiver:
        url = f"http://127.2:{receiver.server_port}/in"  # a name to all but the resolver
        service = start_service({"plugins.notify": {"allow": [url]}})
        hooks = Subscriptions(service.client)
        hooks.add(url, service.run(sh("true")).id)
        error = eventually(lambda: hooks.list()[0].last_error)
    assert ("127.0.0.2 is a loopback address" in error, receiver.connections) == (True, 0)


def test_a_token_for_templates_sees_only_its_own_subscriptions(start_service, receiver):
    tables = {"plugins.notify.allow": [receiver.url]}
    service = start_service(tables | {"plugins.templates.directory": ROOT / "examples/templates"})
    first, second = (
        service.client_for(service.client.create_token(templates=["count"]).secret) for _ in "12"
    )
    receiver.answers["/refusing"] = lambda handler: handler.answer(500)
    Subscriptions(first).add(f"{receiver.url}/refusing", first.submit(Job(application="count")).id)
    assert [len(Subscriptions(client).list()) for client in (first, second)] == [1, 0]
