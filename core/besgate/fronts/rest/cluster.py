"""The endpoints about the service as a whole, and its queues."""

from attrs import field, frozen

from besgate.fronts.rest.endpoint import USER, Call, Endpoint, flag
from besgate.model import Queue, ServiceInfo
from besgate.model.checks import doc


@frozen
class QueueList:
    """The queues of every backend."""

    queues: tuple[Queue, ...]


@frozen
class ServiceChange:
    """What an administrator can change while the service runs."""

    accepting: bool = field(metadata=doc("Whether the service takes new jobs."))


def list_queues(call: Call, user: str | None, everything: bool) -> QueueList:
    """List the queues that you may use, with your projects, QOS and limits, as last read."""
    queues = call.service.queues.of(call.caller, user)
    return QueueList(tuple(q for q in queues if everything or q.allowed is not False))


async def get_service(call: Call) -> ServiceInfo:
    """Describe the service, and say whether its schedulers answer."""
    return call.service.info()


async def modify_service(call: Call) -> ServiceInfo:
    """Stop or start accepting new jobs. This needs the admin role."""
    change = await call.json(ServiceChange)
    await call.service.reception.set_accepting(call.caller, change.accepting)
    return call.service.info()


_ALL = flag("all", "Also those that you may not use.", keyword="everything")

ENDPOINTS = (
    Endpoint("GET", "/queues", list_queues, (USER, _ALL)),
    Endpoint("GET", "/service", get_service),
    Endpoint("PATCH", "/service", modify_service, body=ServiceChange),
)
