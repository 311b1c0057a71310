"""WS-Security: the UsernameToken and the Timestamp."""

from datetime import UTC, datetime, timedelta

from besgate.fronts.soap.envelope import Envelope
from besgate.fronts.soap.names import WSSE, WSU
from besgate.hookspecs import Credential
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import NotAuthenticated

_CLOCK_SKEW = timedelta(minutes=5)


def credential(envelope: Envelope) -> Credential | None:
    if (security := envelope.header(WSSE.Security)) is None:
        return None
    if (expires := security.find(f"{WSU.Timestamp}/{WSU.Expires}")) is not None:
        _check_expiry(expires)
    if (token := security.find(WSSE.UsernameToken)) is None:
        return None
    user, password = token.find(WSSE.Username), token.find(WSSE.Password)
    if user is None or password is None:
        raise NotAuthenticated("the UsernameToken needs a Username and a Password")
    kind = (xml.attribute(password, "Type") or "PasswordText").strip()
    if kind.endswith("PasswordDigest"):
        raise NotAuthenticated(
            "PasswordDigest is not accepted: checking one needs the password in clear, and the "
            "service stores only its hash. Send PasswordText"
        )
    if not kind.endswith("PasswordText"):
        raise NotAuthenticated(f"the password type {kind!r:.200} is unknown; send PasswordText")
    return Credential(secret=xml.token(password), user=xml.token(user))


def _check_expiry(expires: Element) -> None:
    try:
        moment = datetime.fromisoformat(xml.token(expires))
    except ValueError:
        raise xml.invalid(expires, "is not a date and time") from None
    now = datetime.now(UTC)
    if now - moment.replace(tzinfo=moment.tzinfo or UTC) > _CLOCK_SKEW:
        raise NotAuthenticated(
            f"the message expired at {moment.isoformat()}, and the service's clock says "
            f"{now.isoformat(timespec='seconds')}"
        )
