"""The audit log: one line of JSON for each thing that was done, or refused."""

from collections.abc import Iterable, Mapping
from typing import Self

from besgate.config import Config
from besgate.engine import AuditLog
from besgate.service.access.callers import Caller


class Audit(AuditLog):
    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.state, by_host=bool(config.postgresql))

    def record(self, action: str, caller: Caller | None = None, /, **facts: object) -> None:
        self.add(action, **(_who(caller) if caller else {}) | facts)

    def record_all(
        self, action: str, caller: Caller, facts: Iterable[Mapping[str, object]]
    ) -> None:
        self.add_all(action, ({**_who(caller), **each} for each in facts))


def _who(caller: Caller) -> dict[str, object]:
    return {
        "user": caller.name,
        "identity": caller.identity.name,
        "token": caller.token and caller.token.id,
        "address": caller.address,
    }
