"""The routes about the service as a whole, its cluster, and the caller."""

import attrs
from attrs import field, frozen

from besgate.fronts.rest.parameters import USER, choice, flag, route
from besgate.hookspecs import NodeTerm, Parameter, RestCall
from besgate.model import CallerInfo, DeviceFlow, Node, Queue, ServiceInfo, Token
from besgate.model.access import Shell, TokenRequest
from besgate.model.checks import doc


@frozen
class QueueList:
    """The queues of every backend."""

    queues: tuple[Queue, ...]


@frozen
class ServiceChange:
    """What an administrator can change while the service runs."""

    accepting: bool = field(metadata=doc("Whether the service takes new jobs."))


@frozen
class NodeList:
    """The nodes of every backend."""

    nodes: tuple[Node, ...]


@frozen
class TokenList:
    """Tokens that have not expired, oldest first."""

    tokens: tuple[Token, ...]


@frozen
class LoginOptions:
    """The identity providers that `besgate login` can use."""

    device_flows: tuple[DeviceFlow, ...]


async def list_nodes(call: RestCall) -> NodeList:
    """List the compute nodes, as they were last read."""
    return NodeList(await call.session.nodes(call.where))


async def list_queues(call: RestCall, user: str | None, everything: bool) -> QueueList:
    """List the queues that you may use, with your projects, QOS and limits, as last read."""
    return QueueList(await call.session.queues(all=everything, user=user))


async def get_service(call: RestCall) -> ServiceInfo:
    """Describe the service, and say whether its schedulers answer."""
    return await call.session.info()


async def modify_service(call: RestCall) -> ServiceInfo:
    """Stop or start accepting new jobs. This needs the admin role."""
    return await call.session.set_accepting(call.body.accepting)


async def get_login_options(call: RestCall) -> LoginOptions:
    """Say how to log in. This needs no credential."""
    return LoginOptions(tuple(await call.device_flows()))


async def get_caller(
    call: RestCall, user: str | None, backend: str | None, **shell: str | None
) -> CallerInfo:
    """Say who you are, what you may do, and whether your shell is on the cluster itself."""
    if not (shell["account"] and shell["host"]):
        return call.caller
    described = Shell(**{name: value or "" for name, value in shell.items()})
    on_cluster = await call.session.is_on_cluster(described, user, backend)
    return attrs.evolve(call.caller, on_cluster=on_cluster)


async def create_token(call: RestCall) -> Token:
    """Get a token for yourself. It ends no later than the one that you ask with."""
    return await call.session.create_token(**attrs.asdict(call.body, recurse=False))


async def list_tokens(call: RestCall) -> TokenList:
    """List your tokens. An administrator gets everyone's."""
    return TokenList(await call.session.tokens())


async def revoke_token(call: RestCall, token_id: str) -> Token:
    """Revoke a token, and all that it was used to get."""
    return await call.session.revoke_token(token_id)


_ALL = flag("all", "Also those that you may not use.", keyword="everything")
_ID = Parameter("id", "path", "The token's id.", {"type": "string"}, str, keyword="token_id")
_FOR_ON_CLUSTER = (
    *(
        Parameter(name, "query", f"For `on_cluster`: {what}.", {"type": "string"}, str)
        for name, what in (
            ("account", "your shell's Unix account"),
            ("host", "the name of its machine"),
            ("boot_id", "that machine's /proc/sys/kernel/random/boot_id"),
            ("backend", "the backend that the job names"),
        )
    ),
    choice("via", "query", "How you reach the service.", ("network", "socket", "personal")),
    USER,
)

OPERATIONS = (
    route("GET nodes", list_nodes, terms=NodeTerm),
    route("GET queues", list_queues, USER, _ALL),
    route("GET service", get_service),
    route("PATCH service", modify_service, body=ServiceChange),
    route("GET login", get_login_options, permission=None),
    route("GET me", get_caller, *_FOR_ON_CLUSTER),
    route("POST tokens", create_token, body=TokenRequest, status=201),
    route("GET tokens", list_tokens),
    route("DELETE tokens/{id}", revoke_token, _ID),
)
