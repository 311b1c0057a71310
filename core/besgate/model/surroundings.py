"""What a job takes along from the shell that submits it on the cluster itself."""

import base64
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import attrs
from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import doc, flag, mapping, optional
from besgate.model.errors import TooLarge

MAX_VARIABLES_BYTES = 2 * 1024 * 1024  # Linux starts no program with more
LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rss", "stack")
UNLIMITED = -1


def pack_variables(variables: Mapping[str, str]) -> str:
    """For `Surroundings.variables`. Bytes that are not UTF-8 are as `os.environ` has them."""
    text = "".join(f"{name}={value}\0" for name, value in variables.items())
    return base64.b64encode(text.encode(errors="surrogateescape")).decode()


def _packed(_: object, member: "attrs.Attribute[str]", value: str) -> None:
    try:
        size = len(base64.b64decode(value, validate=True))
    except (TypeError, ValueError):
        raise checks.invalid(member, "must be base64") from None
    if size > MAX_VARIABLES_BYTES:
        raise TooLarge(f"the environment has {size:,} bytes; the limit is {MAX_VARIABLES_BYTES:,}")


def _limits(_: object, member: "attrs.Attribute[Any]", values: Mapping[str, int]) -> None:
    for name, value in values.items():
        if name not in LIMITS:
            raise checks.invalid(member, f"has {name!r:.80}, which is none of {', '.join(LIMITS)}")
        if type(value) is not int or not UNLIMITED <= value < 2**63:
            raise checks.invalid(member, f"needs a whole number from -1 up for {name}")


_umask = checks.rule(
    lambda value: type(value) is int and 0 <= value <= 0o777,
    "must be a whole number from 0 to 511, which is 777 in octal",
)


@frozen(kw_only=True, slots=False)
class Surroundings:
    """A shell's state. It is sealed while its job lasts, and is never given back."""

    account: str = field(
        validator=[checks.required, checks.names],
        metadata=doc("The shell's Unix account. A job that runs as another gets none of this."),
    )
    variables: str = optional(
        "Its environment, as `env -0 | base64 -w0` prints it.", _packed, default="", secret=True
    )
    limits: Mapping[str, int] = mapping(
        "Its soft limits, named as `prlimit` does, in bytes or seconds; -1 for none.", _limits
    )
    umask: int | None = optional("Its umask.", _umask)
    group: str | None = optional(
        "Its Unix group, which must be one of the account's.", checks.names
    )
    host: str | None = optional("The name of its machine.", checks.names)
    script_path: str | None = optional("The file that the script came from.", checks.filled)
    all_variables: bool = optional(
        "Whether the job gets every variable, or only those `exported`.", default=True
    )
    exported: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.names,
        metadata=doc("The variables that the job gets in any case."),
    )
    login: bool = flag("Read the login profile though it has `all_variables`.")

    def without(self, names: Collection[str]) -> "Surroundings":
        """The same, less these variables."""
        kept = {name: value for name, value in self.environment.items() if name not in names}
        return attrs.evolve(self, variables=pack_variables(kept))

    @cached_property
    def environment(self) -> Mapping[str, str]:
        """The `variables` by name, without besgate's own token."""
        entries = base64.b64decode(self.variables).decode(errors="surrogateescape").split("\0")
        pairs = (entry.partition("=") for entry in entries)
        return {n: value for n, equals, value in pairs if n and equals and n != "BESGATE_TOKEN"}
