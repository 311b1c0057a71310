"""The `[plugins.notify]` table."""

from pathlib import Path

from attrs import field, frozen
from attrs.validators import gt, le

from besgate.model import Duration, InvalidRequest, UnsupportedFeature
from besgate_notify.destinations import Destination

_DAY = 86400.0


def _prefixes(_: object, __: object, urls: tuple[str, ...]) -> None:
    for place, url in enumerate(urls):
        try:
            if Destination.parse(url).query:
                raise InvalidRequest("the URL is a prefix, and can have no query")
        except InvalidRequest as error:
            raise ValueError(f"allow[{place}]: {error}") from None


@frozen(kw_only=True)
class NotifySettings:
    allow: tuple[str, ...] = field(default=(), validator=_prefixes)
    """URL prefixes to deliver to. Scheme, host and port must be equal, and the path is matched by
    whole segments."""
    ca: Path | None = None
    """A PEM file of the authorities of receivers' certificates, in place of the system's."""
    max_per_user: int = field(default=100, validator=gt(0))
    """The most subscriptions. Simultaneous CreateActivity requests can reach twice this."""
    max_lifetime: Duration = field(default=30 * _DAY, validator=[gt(0), le(36600 * _DAY)])
    """Of a subscription, from when it is made or renewed."""
    timeout: Duration = field(default=15.0, validator=gt(0))
    """For the whole of one attempt."""
    first_pause: Duration = field(default=1.0, validator=gt(0))
    """The first pause. It doubles with each failure, and `Retry-After` can lengthen it."""
    max_pause: Duration = field(default=600.0, validator=gt(0))
    """The longest pause."""
    give_up_after: Duration = field(default=3 * _DAY, validator=gt(0))
    """How long every attempt must have failed before deliveries stop."""

    @property
    def hosts(self) -> list[str]:
        return [Destination.parse(prefix).host for prefix in self.allow]

    def destination(self, url: str) -> Destination:
        """Raises unless the site allows it. The list is not shown, as its paths may be secret."""
        wanted = Destination.parse(url)
        if not any(Destination.parse(prefix).covers(wanted) for prefix in self.allow):
            message = "the URL is not on this site's allow-list (plugins.notify.allow)"
            raise UnsupportedFeature(message, ["url"])
        return wanted
