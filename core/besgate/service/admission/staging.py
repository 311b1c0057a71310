"""Which transfers a job may ask for."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from besgate.config import StagingConfig
from besgate.hookspecs import StagingProtocol
from besgate.hookspecs.addresses import ForbiddenAddress, check_address
from besgate.hookspecs.staging import is_allowed
from besgate.model import (
    ConfigError,
    InvalidRequest,
    Job,
    NotAuthorized,
    Staging,
    UnsupportedFeature,
    codec,
)


class StagingPolicy:
    def __init__(self, config: StagingConfig, installed: Mapping[str, StagingProtocol]) -> None:
        for name in set(config.schemes or ()) - installed.keys():
            raise ConfigError(
                f"staging.schemes: {name!r} is unknown; {codec.suggest(name, installed)}"
            )
        self._hosts = config.hosts
        self._protocols = {
            name: protocol
            for name, protocol in sorted(installed.items())
            if config.schemes is None or name in config.schemes
        }

    @property
    def offer(self) -> dict[str, tuple[str, ...]]:
        """The kinds of credential, by scheme."""
        return {name: tuple(each.credentials) for name, each in self._protocols.items()}

    def check(self, job: Job) -> None:
        for entry in job.staging:
            protocols = [self._protocol(entry, uri) for uri in (entry.source, entry.target) if uri]
            for kind in entry.credential.kinds if entry.credential else ():
                if not any(kind in protocol.credentials for protocol in protocols):
                    names = " or ".join(protocol.name for protocol in protocols) or "no transfer"
                    message = f"{entry.file} has a {kind}, and {names} takes none"
                    raise UnsupportedFeature(message, ["staging"])

    def check_addresses(self, job: Job) -> None:
        """For a user with no shell. Names are looked up only when the transfer is made."""
        uris = (uri for entry in job.staging for uri in (entry.source, entry.target) if uri)
        for url in map(urlsplit, uris):
            try:
                protocol = self._protocols.get(url.scheme)
                check_address(
                    (protocol.host(url) if protocol else url.hostname) or "", self._hosts or ()
                )
            except ValueError as error:  # of a forwarded job, which `check` does not see
                raise InvalidRequest(f"a URI is wrong: {error}", ["staging"]) from None
            except ForbiddenAddress as error:
                raise NotAuthorized(f"{error} in staging.hosts", ["staging"]) from None

    def _protocol(self, entry: Staging, uri: str) -> StagingProtocol:
        url = urlsplit(uri)
        if (protocol := self._protocols.get(url.scheme)) is None:
            offered = ", ".join(self._protocols) or "none"
            message = f"{entry.file} uses the scheme {url.scheme:.20}; this service has {offered}"
            raise UnsupportedFeature(message, ["staging"])
        try:
            host = protocol.host(url)
        except ValueError as error:
            raise InvalidRequest(f"a URI of {entry.file} is wrong: {error}", ["staging"]) from None
        if host is not None and not is_allowed(host, self._hosts):
            message = f"the site does not allow staging with the host {host}"
            raise UnsupportedFeature(message, ["staging"])
        return protocol
