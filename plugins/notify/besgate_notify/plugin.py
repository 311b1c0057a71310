"""The hooks."""

import ssl
from collections.abc import Awaitable, Callable, Iterator

from lxml import etree

from besgate.hookspecs import Context, Element, Site, hookimpl
from besgate.model import ConfigError
from besgate_notify import rest
from besgate_notify.messages import BES
from besgate_notify.settings import NotifySettings
from besgate_notify.soap import Producer
from besgate_notify.subscriptions import SubscriptionOperations

_EXTENSION = "http://schemas.ggf.org/bes/2006/08/bes-extensions/SupportsSubscriptions"


class Notify:
    def __init__(self, site: Site) -> None:
        self._settings, self._substates = site.settings(NotifySettings), site.state_model.namespace
        self._subscriptions = SubscriptionOperations(self._settings)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # it checks the chain and the host
        if self._settings.ca:
            try:
                self._tls.load_verify_locations(ca := site.path(self._settings.ca))
            except OSError as error:
                message = f"plugins.notify.ca: {ca} gives no certificates: {error.strerror}"
                raise ConfigError(message) from None
        elif self._settings.allow:
            self._tls.load_default_certs()

    @hookimpl
    def besgate_operations(self) -> list[object]:
        return [*rest.operations(self._subscriptions), *Producer(self._subscriptions).operations()]

    @hookimpl
    def besgate_tasks(self, context: Context) -> list[Callable[[], Awaitable[None]]]:
        # Workers load this module, and need no HTTP.
        from besgate_notify.delivery import Deliveries, EventSender

        sender = EventSender(context, self._settings, self._tls, self._substates)
        self._subscriptions.open(context)
        return [Deliveries(context, sender.serve).run]

    @hookimpl
    async def besgate_remove_user(self, is_theirs: Callable[[str], bool]) -> None:
        await self._subscriptions.remove_all(is_theirs)

    @hookimpl
    def besgate_factory_attributes(self) -> Iterator[Element]:
        if self._settings.allow:
            extension = etree.Element(f"{{{BES}}}BESExtension")
            extension.text = _EXTENSION
            yield extension


@hookimpl
def besgate_configure(site: Site) -> Notify:
    return Notify(site)
