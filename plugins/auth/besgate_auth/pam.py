"""Passwords, through the machine's PAM."""

import asyncio
import hmac
import pwd
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from attrs import field, frozen
from attrs.validators import ge

from besgate.hookspecs import Authenticator, Credential, Identity, Site, hookimpl
from besgate.model import Duration

_DISALLOW_NULL_AUTHTOK = 1
_THREADS = 8
_MAX_PASSWORD = 512  # PAM's own


@frozen(kw_only=True)
class PamSettings:
    service: str = "besgate"
    """The file in `/etc/pam.d`. If there is none, PAM uses `other`."""
    remember_for: Duration = field(default=60.0, validator=ge(0))
    """How long a right password is not checked again, even if it has changed. A SOAP client sends
    its password with every request, and checking one is slow by design."""


class Pam(Authenticator):
    name = "pam"
    checks_passwords = True

    def __init__(self, settings: PamSettings) -> None:
        self._settings = settings
        self._key = secrets.token_bytes()
        self._accepted: dict[str, tuple[bytes, float]] = {}
        # Its own, as PAM sleeps after a wrong password, and jobs are stored on the loop's threads.
        self._threads = ThreadPoolExecutor(_THREADS, "pam")

    @hookimpl
    def besgate_authenticators(self) -> Iterator[Authenticator]:
        yield self

    async def authenticate(self, credential: Credential) -> Identity | None:
        user, password = credential.user, credential.secret
        # C would stop reading at a NUL.
        if not (user and password) or "\0" in user + password or len(password) > _MAX_PASSWORD:
            return None
        digest = hmac.digest(self._key, password.encode(), "sha256")
        remembered, until = self._accepted.get(user, (b"", 0.0))
        if not (time.monotonic() < until and hmac.compare_digest(digest, remembered)):
            loop = asyncio.get_running_loop()
            if not await loop.run_in_executor(self._threads, self._accepts, user, password):
                return None
            self._accepted[user] = digest, time.monotonic() + self._settings.remember_for
        return Identity(user, account=user)

    def _accepts(self, user: str, password: str) -> bool:
        import pamela  # it loads libpam, which a site that only wants OIDC need not have

        try:
            # `pamela.authenticate` takes no flags. Without this one, a site's `nullok` would let
            # any password into an account that has none.
            talk = pamela.new_simple_password_conv([password], "utf-8")
            handle = pamela.pam_start(self._settings.service, user, talk)
            verdict = pamela.PAM_AUTHENTICATE(handle, _DISALLOW_NULL_AUTHTOK)
            pamela.pam_end(handle, verdict or pamela.PAM_ACCT_MGMT(handle, _DISALLOW_NULL_AUTHTOK))
            return pwd.getpwnam(user).pw_name == user
        except (pamela.PAMError, KeyError):
            return False


@hookimpl
def besgate_configure(site: Site) -> Pam:
    return Pam(site.settings(PamSettings))
