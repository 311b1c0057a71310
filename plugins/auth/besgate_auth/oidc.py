"""Bearer tokens that an OpenID provider has signed."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import jwt
from attrs import field, frozen
from attrs.validators import ge, gt

from besgate.hookspecs import Authenticator, Context, Credential, Identity, Site, hookimpl
from besgate.model import ConfigError, DeviceFlow, Duration, NotAuthenticated
from besgate_auth.provider import Provider, check_url

# Never a shared secret, nor "none".
_ALGORITHMS = [
    "EdDSA",
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
]
_CAUSES: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidAudienceError: "is meant for another audience",
}


@frozen(kw_only=True)
class OidcSettings:
    issuer: str = field(validator=lambda _, __, url: check_url(url))
    """Exactly as in the tokens. It must be https, except on loopback."""
    former_issuer: str | None = None
    """If the same provider, with the same subjects, has moved: the `issuer` that it had."""
    audience: str | None = None
    """What a token's `aud` must hold. By default, `client_id`."""
    client_id: str | None = None
    """A public client that may use the device flow. It turns on `besgate login`."""
    scope: str = "openid profile email"
    """What `besgate login` asks for."""
    ca: Path | None = None
    """The authority of the provider's certificate, in place of the system's."""
    leeway: Duration = field(default=30.0, validator=ge(0))
    """How far the provider's clock may differ from the service's."""
    refresh_interval: Duration = field(default=300.0, validator=gt(0))
    """The age at which the provider's keys are fetched again."""

    def __attrs_post_init__(self) -> None:
        if not (self.audience or self.client_id):
            raise ValueError("it needs an audience, or a client_id to serve as one")


class Oidc(Authenticator):
    def __init__(self, name: str, settings: OidcSettings, site: Site) -> None:
        self.name, self._settings = name, settings
        self._audience = settings.audience or settings.client_id
        ca = settings.ca and site.path(settings.ca)
        self._provider = Provider(settings.issuer, ca, settings.refresh_interval)

    async def authenticate(self, credential: Credential) -> Identity | None:
        if not (token := credential.secret):
            return None
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except (jwt.PyJWTError, ValueError):
            return None
        if unverified["payload"].get("iss") != self._settings.issuer:
            return None
        header = unverified["header"]
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            raise self._refusal("is not signed with a public key")
        for key in await self._provider.keys(header.get("kid"), algorithm):
            if claims := self._verified(token, key):
                return Identity(claims["sub"], claims=claims)
        raise self._refusal("is signed by none of the provider's keys")

    def _verified(self, token: str, key: jwt.PyJWK) -> dict[str, Any] | None:
        try:
            return jwt.decode(
                token,
                key,
                algorithms=_ALGORITHMS,
                audience=self._audience,
                issuer=self._settings.issuer,
                leeway=self._settings.leeway,
                options={"require": ["exp", "iss", "aud", "sub"]},
            )
        except jwt.InvalidSignatureError:
            return None
        except jwt.MissingRequiredClaimError as error:
            raise self._refusal(f"lacks the claim {error.claim}") from None
        except jwt.PyJWTError as error:
            raise self._refusal(_CAUSES.get(type(error), "is malformed")) from None

    def _refusal(self, cause: str) -> NotAuthenticated:
        return NotAuthenticated(f"the token from {self.name} {cause}")

    async def device_flow(self) -> DeviceFlow | None:
        if not (client_id := self._settings.client_id):
            return None
        metadata = await self._provider.metadata()
        if not metadata.get("device_authorization_endpoint"):
            return None
        return DeviceFlow(
            name=self.name,
            client_id=client_id,
            scope=self._settings.scope,
            device_authorization_endpoint=metadata["device_authorization_endpoint"],
            token_endpoint=metadata["token_endpoint"],
            token="id_token" if self._audience == client_id else "access_token",
        )


class Providers:
    def __init__(self, site: Site) -> None:
        tables = site.settings(Mapping[str, OidcSettings])  # type: ignore[type-abstract]
        if len({settings.issuer for settings in tables.values()}) < len(tables):
            raise ConfigError("plugins.oidc has one issuer twice")
        self._tables = tables
        self._all = [Oidc(name, settings, site) for name, settings in tables.items()]

    @hookimpl
    def besgate_authenticators(self) -> list[Oidc]:
        return self._all

    @hookimpl
    def besgate_tasks(self, context: Context) -> list[Callable[[], Awaitable[None]]]:
        """Each name is tied to its issuer, or another's subjects would get its jobs and tokens."""
        for name, settings in self._tables.items():
            if (known := context.records().get(name)) not in (
                None,
                settings.issuer,
                settings.former_issuer,
            ):
                raise ConfigError(
                    f"plugins.oidc.{name} has been {known}, whose users' jobs and tokens would "
                    "pass to another provider's. Choose a new name, or if it has only moved, "
                    "set former_issuer"
                )

        async def note_issuers() -> None:
            for name, settings in self._tables.items():
                await context.swap(name, context.records().get(name), settings.issuer)

        return [note_issuers]


@hookimpl
def besgate_configure(site: Site) -> Providers:
    return Providers(site)
