"""What an HTTP request presents, for the service to make a caller of."""

import base64
import contextlib
import re
from collections.abc import AsyncIterator
from urllib.parse import unquote

from starlette.requests import Request

from besgate.config import ServerConfig
from besgate.hookspecs import Credential
from besgate.model import InvalidRequest, NotAuthenticated, NotAuthorized
from besgate.service import Caller, Origin, Service
from besgate.web.peers import client_address, peer_of


@contextlib.asynccontextmanager
async def caller(
    service: Service,
    request: Request,
    in_message: Credential | None = None,
    *,
    is_control: bool = False,
    for_metrics: bool = False,
) -> AsyncIterator[Caller]:
    peer = peer_of(request)
    origin = Origin(
        address=client_address(request),
        on_behalf_of=_single(request, "besgate-on-behalf-of"),
        connection=None if peer.proxies else peer,
        is_control=is_control,
    )
    credential = in_message or _credential(request, service.config.server)
    try:
        async with service.gate.enter(credential, origin) as entered:
            peer.authenticated = True
            if entered.token and entered.token.metrics and not for_metrics:
                raise NotAuthorized("this token can read only /metrics")
            yield entered
    finally:
        if peer.closed:  # it may have closed before it was counted, and so not been released
            service.gate.connections.release(peer)


def _single(request: Request, header: str) -> str | None:
    """Refuse a repeated header: one may be the client's own, which a proxy has let through."""
    if len(values := request.headers.getlist(header)) > 1:
        raise InvalidRequest(f"the header {header} is given twice")
    return values[0] if values else None


def _credential(request: Request, server: ServerConfig) -> Credential:
    scheme, _, value = request.headers.get("authorization", "").strip().partition(" ")
    if scheme.lower() == "bearer":
        return Credential(secret=value.strip())
    # A browser adds a certificate, or a remembered password, to what any page makes it send.
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise NotAuthenticated("a page of another site must send a bearer token")
    if not scheme:
        return _of_the_connection(request, server)
    if scheme.lower() != "basic":
        # The message does not repeat the header: its first word may be the token itself.
        raise NotAuthenticated("the Authorization header must begin with Bearer or Basic")
    try:
        pair = base64.b64decode(value.strip()).decode()
        # The name that goes with one of our tokens may itself have a colon.
        user, password = re.split(":(?=bgt_)" if ":bgt_" in pair else ":", pair, maxsplit=1)
    except ValueError:
        raise NotAuthenticated("the Basic credential is not user:password") from None
    return Credential(secret=password, user=user)


def _of_the_connection(request: Request, server: ServerConfig) -> Credential:
    if not (peer := peer_of(request)).proxies:
        return Credential(certificate=peer.certificate, peer_uid=peer.uid)
    if not (server.certificate_header and (pem := _single(request, server.certificate_header))):
        return Credential()  # what the connection proves is the proxy's, not its client's
    if peer.could_be_any_user:
        raise NotAuthenticated(
            "a forwarded certificate is not believed over TCP from this machine, where any user "
            "could send one; the proxy must use the Unix socket"
        )
    try:
        return Credential(certificate=base64.b64decode(re.sub("-----[^-]+-----", "", unquote(pem))))
    except ValueError:
        raise NotAuthenticated("the forwarded certificate is not in PEM") from None
