"""OAuth's device flow (RFC 8628): the user approves in any browser, and we get their token."""

import base64
import hashlib
import ipaddress
import json
import secrets
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode, urlsplit

from besgate.model import DeviceFlow, NotAuthenticated, ServiceUnavailable

_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_DEFAULT_INTERVAL = 5
_TIMEOUT = 30


def is_private(url: str) -> bool:
    """Whether what is sent there crosses no network in clear."""
    parts = urlsplit(url)
    try:
        local = (
            parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        )
    except ValueError:
        local = False
    return parts.scheme in ("https", "unix") or (parts.scheme == "http" and local)


def log_in(flow: DeviceFlow, tls: ssl.SSLContext, show: Callable[[str, str], None]) -> str:
    """`show` is given the page to open, and the code to enter there."""
    client = {"client_id": flow.client_id}
    # PKCE (RFC 7636). Some providers demand it, and the others ignore it.
    verifier = secrets.token_urlsafe(48)
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=")
    pkce = {"code_challenge": challenge.decode(), "code_challenge_method": "S256"}
    try:
        offer = _post(flow.device_authorization_endpoint, tls, scope=flow.scope, **pkce, **client)
        _check(flow, offer)
        page = offer.get("verification_uri_complete") or offer.get("verification_uri")
        show(page or offer["verification_url"], offer["user_code"])  # the last is Google's word
        interval = float(offer.get("interval", _DEFAULT_INTERVAL))
        deadline = time.monotonic() + float(offer["expires_in"])
        while time.monotonic() < deadline:
            time.sleep(max(interval, 0.2))
            reply = _post(
                flow.token_endpoint,
                tls,
                grant_type=_GRANT,
                device_code=offer["device_code"],
                code_verifier=verifier,
                **client,
            )
            if reply.get("error") == "slow_down":
                interval += _DEFAULT_INTERVAL
            elif reply.get("error") != "authorization_pending":
                _check(flow, reply)
                return str(reply[flow.token])
    except KeyError as absent:
        raise ServiceUnavailable(f"the provider {flow.name} gave no {absent.args[0]}") from None
    raise NotAuthenticated("the code ran out before the login was approved")


def _check(flow: DeviceFlow, reply: dict[str, Any]) -> None:
    if "error" in reply:
        cause = reply.get("error_description") or reply["error"]
        raise NotAuthenticated(f"the provider {flow.name} refused the login: {cause}")


def _post(url: str, tls: ssl.SSLContext, **form: str) -> dict[str, Any]:
    if not is_private(url):
        raise ServiceUnavailable(f"the provider's address {url} is not https")
    request = urllib.request.Request(url, urlencode(form).encode(), {"Accept": "application/json"})
    try:
        try:
            response = urllib.request.urlopen(request, timeout=_TIMEOUT, context=tls)
        except urllib.error.HTTPError as refusal:
            response = refusal  # which is how "not yet" comes
        with response:
            return dict(json.load(response))
    except OSError as error:
        raise ServiceUnavailable(f"cannot reach {url}: {getattr(error, 'reason', error)}") from None
    except (ValueError, TypeError):
        raise ServiceUnavailable(f"{url} does not answer as an identity provider does") from None
