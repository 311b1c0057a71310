"""Refusing a rule that names nobody, and so would bind nobody in silence."""

import pwd
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from besgate.hookspecs import Context
from besgate.model import ConfigError
from besgate_policy.rules import REALMS, PolicySettings

_WILDCARD = re.compile(r"[*?\[]")
_FORMS = {
    "users": "a user that has been added, an account, or an identity such as x509:/O=Lab/CN=Ann",
    "accounts": "an account that jobs can run as",
    "backends": "a backend",
}


def check_names(settings: PolicySettings, context: Context) -> None:
    is_account = partial(_is_account, context.sole_account)
    tests: dict[str, Callable[[str], bool]] = {
        "users": partial(_is_owner, context.owners(), is_account),
        "accounts": is_account,
        "backends": lambda pattern: any(fnmatchcase(name, pattern) for name in context.calendars),
    }
    for kind, rules in (("ceilings", settings.ceilings), ("quotas", settings.quotas)):
        for number, rule in enumerate(rules):
            for key in (*tests, "projects", "queues"):
                for problem in _problems(getattr(rule, key), key, tests.get(key, bool)):
                    raise ConfigError(f"plugins.policy.{kind}[{number}].{key}: {problem}")


def _problems(patterns: Sequence[str], key: str, can_match: Callable[[str], bool]) -> Iterator[str]:
    exempt = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
    for pattern in wanted:
        if not can_match(pattern):
            yield f"{pattern!r} can match nothing; it must name {_FORMS.get(key, 'something')}"
    if "*" in exempt or (wanted and all(_is_exempt(each, exempt) for each in wanted)):
        yield "it exempts all that it names"


def _is_exempt(pattern: str, exempt: Sequence[str]) -> bool:
    is_plain = not _WILDCARD.search(pattern)
    return pattern in exempt or (is_plain and any(fnmatchcase(pattern, each) for each in exempt))


def _is_account(sole_account: str | None, pattern: str) -> bool:
    if sole_account:
        return fnmatchcase(sole_account, pattern)
    if _WILDCARD.search(pattern):  # a name service need not list its accounts
        return ":" not in pattern
    try:
        return pwd.getpwnam(pattern).pw_name == pattern
    except (KeyError, ValueError):
        return False


def _is_owner(owners: Collection[str], is_account: Callable[[str], bool], pattern: str) -> bool:
    """A portal names its own users, so only the portal's name can be checked."""
    name = pattern.rpartition(" via ")[2]
    if wildcard := _WILDCARD.search(name):
        head = name[: wildcard.start()]
        # With no colon, it could yet go on to name a portal's user.
        return ":" not in head or any(
            each.startswith(head) or ("*" in each and head.startswith(each.partition("*")[0]))
            for each in owners
        )
    realm, colon, account = name.rpartition(":")
    if realm + colon in REALMS and (is_account(account) or colon):
        return name in owners or is_account(account) or _is_account(None, account)
    return any(fnmatchcase(name, each) for each in owners)
