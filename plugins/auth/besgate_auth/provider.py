"""What an OpenID provider publishes: its endpoints and its keys."""

import asyncio
import ipaddress
import json
import logging
import math
import ssl
import time
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jwt

from besgate.model import ConfigError, ServiceUnavailable

log = logging.getLogger("besgate.oidc")

_TIMEOUT = 10
_MAX_DOCUMENT = 1024 * 1024
_PAUSE_SECONDS = 5
"""Between fetches, as anyone can send a token that names an unknown key."""
_OUTAGE_SECONDS = 86400
"""For how long the keys are used while the provider cannot be reached."""


def check_url(url: str) -> str:
    parts = urlsplit(url)
    try:
        local = (
            parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        )
    except ValueError:
        local = False
    if not (parts.scheme == "https" or (parts.scheme == "http" and local)):
        raise ValueError(f"{url!r} is not an https URL")
    return url


class _OnlySafeRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        check_url(arguments[-1])
        return super().redirect_request(*arguments)


class Provider:
    def __init__(self, issuer: str, ca: Path | None, refresh_interval: float) -> None:
        self._issuer, self._refresh_interval = issuer, refresh_interval
        try:
            tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
        except OSError as error:
            raise ConfigError(f"cannot read authorities from {ca}: {error.strerror}") from None
        self._opener = urllib.request.build_opener(tls, _OnlySafeRedirects)
        self._metadata: Mapping[str, Any] = {}
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = self._tried_at = -math.inf
        self._problem = ""
        self._fetch: asyncio.Task[None] | None = None

    async def metadata(self) -> Mapping[str, Any]:
        await self._refresh(wait=False)
        return self._metadata

    async def keys(self, key_id: object, algorithm: str) -> list[jwt.PyJWK]:
        """Those that may have signed a token."""
        await self._refresh(wait=False)
        if not self._matching(key_id, algorithm):
            await self._refresh(wait=True)  # the provider may have a new one
        return self._matching(key_id, algorithm)

    def _matching(self, key_id: object, algorithm: str) -> list[jwt.PyJWK]:
        found = []
        for key in self._keys:
            named = key_id in (None, key.get("kid"))
            if named and (key.get("use", "sig"), key.get("alg", algorithm)) == ("sig", algorithm):
                try:
                    found.append(jwt.PyJWK(key, algorithm))
                except jwt.PyJWTError:
                    continue  # it is of another type
        return found

    async def _refresh(self, *, wait: bool) -> None:
        """While the provider is down, requests go on with the last keys, and do not wait."""
        now = time.monotonic()
        too_old = now - self._fetched_at > self._refresh_interval + _OUTAGE_SECONDS
        due = wait or now - self._fetched_at > self._refresh_interval
        rested = now - self._tried_at > min(_PAUSE_SECONDS, self._refresh_interval)
        if due and rested and (self._fetch is None or self._fetch.done()):
            self._fetch = asyncio.create_task(self._fetch_all())
        if self._fetch and (wait or too_old or (due and not self._problem)):
            await asyncio.shield(self._fetch)
            if self._problem and (wait or too_old):
                raise ServiceUnavailable(self._problem)

    async def _fetch_all(self) -> None:
        try:
            metadata = await self._get(
                f"{self._issuer.rstrip('/')}/.well-known/openid-configuration"
            )
            if metadata["issuer"] != self._issuer:
                raise ValueError(f"it calls itself {metadata['issuer']!r}")
            keys = [dict(key) for key in (await self._get(metadata["jwks_uri"]))["keys"]]
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            self._problem = f"cannot get the keys of {self._issuer}: {error}"
            log.warning("%s", self._problem)
        else:
            self._metadata, self._keys, self._problem = metadata, keys, ""
            self._fetched_at = time.monotonic()
        self._tried_at = time.monotonic()

    async def _get(self, url: str) -> Any:
        def get() -> Any:
            with self._opener.open(check_url(url), timeout=_TIMEOUT) as response:
                return json.loads(response.read(_MAX_DOCUMENT))

        return await asyncio.to_thread(get)
