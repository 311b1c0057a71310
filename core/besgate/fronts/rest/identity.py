"""The endpoints about the caller: who they are, how to log in, and their tokens."""

from attrs import evolve, frozen

from besgate.fronts.rest.endpoint import USER, Call, Endpoint, Parameter, choice
from besgate.model import CallerInfo, DeviceFlow, Token
from besgate.model.access import Shell, TokenRequest
from besgate.service.service import Service


@frozen
class TokenList:
    """Tokens that have not expired, oldest first."""

    tokens: tuple[Token, ...]


@frozen
class LoginOptions:
    """The identity providers that `besgate login` can use."""

    device_flows: tuple[DeviceFlow, ...]


async def get_login_options(service: Service) -> LoginOptions:
    """Say how to log in. This needs no credential."""
    return LoginOptions(tuple(await service.authorizer.authentication.device_flows()))


async def get_caller(
    call: Call, user: str | None, backend: str | None, **shell: str | None
) -> CallerInfo:
    """Say who you are, what you may do, and whether your shell is on the cluster itself."""
    if not (shell["account"] and shell["host"]):
        return call.caller.info()
    described = Shell(**{name: value or "" for name, value in shell.items()})
    on_cluster = call.service.locality.is_on_cluster(call.caller, described, user, backend)
    return evolve(call.caller.info(), on_cluster=on_cluster)


async def create_token(call: Call) -> Token:
    """Get a token for yourself. It ends no later than the one that you ask with."""
    return await call.service.tokens.issue(call.caller, await call.json(TokenRequest))


async def list_tokens(call: Call) -> TokenList:
    """List your tokens. An administrator gets everyone's."""
    return TokenList(tuple(call.service.tokens.all(call.caller)))


async def revoke_token(call: Call, token_id: str) -> Token:
    """Revoke a token, and all that it was used to get."""
    return await call.service.tokens.revoke(call.caller, token_id)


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

ENDPOINTS = (
    Endpoint("GET", "/login", get_login_options, anonymous=True),
    Endpoint("GET", "/me", get_caller, _FOR_ON_CLUSTER),
    Endpoint("POST", "/tokens", create_token, body=TokenRequest, status=201),
    Endpoint("GET", "/tokens", list_tokens),
    Endpoint("DELETE", "/tokens/{id}", revoke_token, (_ID,)),
)
