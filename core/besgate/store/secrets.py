"""Sealing every secret that is stored. The key is a file of its own, so a copy of the database
gives none away."""

import contextlib
import hmac
import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from besgate.model import ServiceUnavailable, codec, own_files

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


T = TypeVar("T")


class SecretKey:
    def __init__(self, state: Path) -> None:
        self._path = state / "secret.key"

    @cached_property
    def _cipher(self) -> "Fernet":
        from cryptography.fernet import Fernet  # most jobs have no credential

        return Fernet(self._path.read_bytes())

    def make_key(self) -> None:
        if not self._path.exists():
            from cryptography.fernet import Fernet

            own_files.create_file(self._path, Fernet.generate_key().decode())

    def seal(self, secret: object) -> bytes:
        try:
            self.make_key()
            return self._cipher.encrypt(json.dumps(codec.dump(secret, defaults=False)).encode())
        except (OSError, ValueError) as error:
            raise ServiceUnavailable(f"the service cannot use its secret.key: {error}") from None

    def fingerprint(self, secret: object) -> str:
        """It tells two secrets apart, and lets nobody who lacks the key try out guesses."""
        self.make_key()
        text = json.dumps(secret, sort_keys=True).encode()
        return hmac.new(self._path.read_bytes(), text, "sha256").hexdigest()

    def opens(self, sealed: bytes) -> bool:
        with contextlib.suppress(ServiceUnavailable):
            self.open(sealed)
            return True
        return False

    def unseal(self, sealed: bytes, kind: type[T]) -> T:
        return codec.load(self.open(sealed), kind)

    def open(self, sealed: bytes) -> Any:
        """As plain data."""
        from cryptography.fernet import InvalidToken

        try:
            return json.loads(self._cipher.decrypt(sealed))
        except (OSError, ValueError, InvalidToken):
            message = "the job's credentials cannot be read: the service's secret.key has changed"
            raise ServiceUnavailable(message) from None
