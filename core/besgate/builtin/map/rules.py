"""Rules on an identity's name and claims.

In a pattern, `*` is any text. `{NAME}` is the name of an account, which the rule can use again.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from attrs import field, frozen

from besgate.hookspecs import Grant, Identity
from besgate.model import Role

_CAPTURE = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)


@frozen(kw_only=True)
class Rule:
    identity: str
    """The pattern of the identities that the rule is for."""
    claims: Mapping[str, Any] = field(factory=dict)
    """Patterns that their claims must match as well."""
    accounts: tuple[str, ...] = ()
    """The Unix accounts that they may run jobs as."""
    shell: bool = False
    """Whether they have a shell on these accounts, even one that does not bear their name."""
    role: Role = Role.USER
    """What they may do."""
    portal: bool = False
    """Whether they may act on behalf of other users."""
    owner: str | None = None
    """Another name to own their jobs under, which joins several identities into one user."""

    def __attrs_post_init__(self) -> None:
        for name, wanted in self.claims.items():
            if isinstance(wanted, list | dict):
                raise ValueError(
                    f'the claim {name} takes one pattern; for a nested one, write "a.b"'
                )
        if self.shell and not self.accounts:
            raise ValueError("shell has no effect without accounts")
        patterns = (self.identity, *map(_text, self.claims.values()))
        captured = [name for pattern in patterns for name in _CAPTURE.findall(pattern)]
        if len(set(captured)) < len(captured):
            raise ValueError("each {NAME} may be in the patterns only once")
        for name in _CAPTURE.findall(" ".join((*self.accounts, self.owner or ""))):
            if name not in captured:
                raise ValueError(f"{{{name}}} is in neither the identity nor a claim")

    def apply(self, identity: Identity) -> Grant | None:
        if not (named := _compiled(self.identity).fullmatch(identity.name)):
            return None
        captures = named.groupdict()
        for name, wanted in self.claims.items():
            matches = map(_compiled(_text(wanted)).fullmatch, _values(identity.claims, name))
            if not (found := next(filter(None, matches), None)):
                return None
            captures |= found.groupdict()

        def filled(template: str) -> str:
            return _CAPTURE.sub(lambda use: captures[use[1]], template)

        accounts = [filled(account) for account in self.accounts]
        return Grant(
            accounts=accounts,
            shell_accounts=accounts if self.shell else (),
            role=self.role,
            portal=self.portal,
            owner=self.owner and filled(self.owner),
        )


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    parts = _CAPTURE.split(pattern)
    parts[::2] = (".*?".join(map(re.escape, plain.split("*"))) for plain in parts[::2])
    parts[1::2] = (rf"(?P<{name}>\w[\w.-]*)" for name in parts[1::2])
    return re.compile("".join(parts), re.ASCII | re.DOTALL)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _values(claims: Any, name: str) -> list[str]:
    """A list gives its members. Dots lead into nested claims, unless the name itself is there."""
    for key in [name] if name in claims else name.split("."):
        claims = claims.get(key) if isinstance(claims, Mapping) else None
    members = claims if isinstance(claims, list) else [claims]
    if name == "scope" and isinstance(claims, str):
        members = claims.split()
    return [_text(member) for member in members if member is not None]
