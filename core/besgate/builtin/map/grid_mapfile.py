"""A grid-mapfile: on each line a subject in quotes, and its accounts with commas between."""

import json
import logging
import re
from collections import Counter
from pathlib import Path

from besgate.hookspecs import Grant
from besgate.model import ConfigError, check_trusted

log = logging.getLogger(__name__)

_ENTRY = re.compile(rb'(?:"((?:[^"\\]|\\.)+)"|([^"\s]+))\s+([^"#\s][^"#]*)(?:#.*)?')
_ESCAPE = re.compile(rb"\\(?:x([0-9A-Fa-f]{2})|(.))")
_ACCOUNT = re.compile(r"\w[\w.@$-]*")


class GridMapfile:
    """Sites write it anew from cron, so it is read again whenever it has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._version: object = None
        self._entries: dict[bytes, list[str]] = {}
        self._subjects = Counter[str]()

    def grant(self, identity: str) -> Grant:
        """An account that only one subject is given is that person's own."""
        if self._version != self._current_version():
            try:
                self.read()
            except ConfigError as error:
                log.error("%s; it maps nobody for now", error)
        accounts = self._entries.get(_key(identity), [])
        own = [account for account in accounts if self._subjects[account] == 1]
        return Grant(accounts=accounts, shell_accounts=own)

    def _current_version(self) -> object:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def read(self) -> None:
        """A bad line costs only itself. Keeping the old file would keep those who were removed."""
        self._version, self._entries = self._current_version(), {}
        check_trusted(self._path)
        try:
            content = self._path.read_bytes()
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error.strerror}") from None
        text = content.decode(json.detect_encoding(content), "replace")
        lines = map(bytes.strip, text.encode().splitlines())
        for number, line in enumerate(lines, start=1):
            try:
                if line and not line.startswith(b"#"):
                    key, accounts = _entry(line)
                    self._entries.setdefault(key, []).extend(accounts)
            except ValueError as error:
                log.warning("%s, line %d, is left out: %s", self._path, number, error)
        self._subjects = Counter(name for names in self._entries.values() for name in set(names))


def _entry(line: bytes) -> tuple[bytes, list[str]]:
    if not (found := _ENTRY.fullmatch(line)):
        raise ValueError('it does not have the form "SUBJECT" ACCOUNT[,ACCOUNT]...')
    accounts = found[3].decode().replace(",", " ").split()
    for account in accounts:
        if account.startswith("."):
            raise ValueError(f"{account!r} is a pool of accounts, and those are not supported")
        if not _ACCOUNT.fullmatch(account):
            raise ValueError(f"{account!r} is no account; does the subject lack its quotes?")
    written = found[1] or found[2]
    raw = _ESCAPE.sub(lambda e: bytes.fromhex(e[1].decode()) if e[1] else e[2], written)
    if "\ufffd" in (subject := raw.decode(errors="replace")):
        raise ValueError("its subject is not UTF-8 text; save the file as UTF-8")
    return _key(f"x509:{subject}" if subject.startswith("/") else subject), accounts


def _key(identity: str) -> bytes:
    """Subjects compare without regard to ASCII's case, or to their attributes' other names."""
    if not identity.startswith("x509:"):
        return identity.encode()
    key = re.sub(rb"/(?:e|email)=", b"/emailaddress=", identity.encode().lower())
    return key.replace(b"/userid=", b"/uid=")
