"""WS-Security: the UsernameToken and the Timestamp."""

from datetime import UTC, datetime, timedelta

from besgate.fronts.soap.envelope import Envelope, first_by_tag
from besgate.fronts.soap.names import WSSE, WSU
from besgate.hookspecs import Credential
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import NotAuthenticated

_CLOCK_SKEW = timedelta(minutes=5)


def credential(envelope: Envelope) -> Credential | None:
    if (security := envelope.by_tag.get(WSSE.Security)) is None:
        return None
    parts = first_by_tag(security)
    if (expires := first_by_tag(parts.get(WSU.Timestamp, ())).get(WSU.Expires)) is not None:
        _check_expiry(expires)
    if (token := parts.get(WSSE.UsernameToken)) is None:
        return None
    parts = first_by_tag(token)
    user, password = parts.get(WSSE.Username), parts.get(WSSE.Password)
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
