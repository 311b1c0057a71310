"""A caller, every rule on what they may do, and the audit of what they did."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import attrs
from attrs import field, frozen

from besgate.config import JobsConfig
from besgate.hookspecs import Identity, Submitter
from besgate.model import CallerInfo, Job, NotAuthorized, Permission, Role, Trait, codec
from besgate.process.login import Login, backend_of
from besgate.state.audit_log import AuditLog
from besgate.store import VIA, JobRecord, TokenRecord

_PERMISSIONS = {
    Role.OBSERVER: (Permission.READ,),
    Role.USER: (Permission.READ, Permission.SUBMIT, Permission.CONTROL),
    Role.ADMIN: tuple(Permission),
}
_FIELDS_FOR_TEMPLATES = Job.fields_with(Trait.FOR_TEMPLATES)
_NO_SHELLS = ("nologin", "false")


@frozen(kw_only=True)
class Caller:
    name: str
    """What their jobs are owned under."""
    role: Role
    identity: Identity
    """What the credential proved."""
    token: TokenRecord | None = None
    on_behalf_of: str | None = None
    address: str | None = None
    accounts: dict[str, Login | str] = field(factory=dict)
    """All that the map gives them, the default first. One that cannot be used has the reason."""
    shell_accounts: Collection[str] = ()
    """Those on which the map says that they have a shell."""
    plugin: str | None = None
    """The one whose background task acts as them."""

    def as_stored(self) -> dict[str, Any]:
        """What `Authorizer.again` needs."""
        identity, user = self.identity, self.on_behalf_of
        return {
            "identity": {"name": identity.name, "account": identity.account},
            "claims": dict(identity.claims),
            "token": self.token and self.token.id,
            "on_behalf_of": user and user.partition(VIA)[0],
            "role": self.role,
            "accounts": list(self.accounts),
            "shell_accounts": [each for each in self.accounts if not self.shares(each)],
        }

    @property
    def proven_name(self) -> str:
        """Their name before the map, which may give several identities one `name`."""
        return self.on_behalf_of or self.identity.name

    @cached_property
    def submitter(self) -> Submitter:
        shared = frozenset(
            account for account in self.accounts if self.is_limited or self.shares(account)
        )
        return Submitter(self.name, self.proven_name, next(iter(self.accounts), None), shared)

    def shares(self, account: str) -> bool:
        """Whether it is not known to be theirs to log in to. Unless the map says that it is, it
        must have a shell and bear their name: `ann`, `pam:ann` or `lab:ann@example.org`."""
        if isinstance(login := self.accounts.get(account, ""), str):
            return True
        if self.role is Role.ADMIN or account in self.shell_accounts:
            return False
        if self.on_behalf_of or self.plugin:
            return True
        names = (self.name, self.identity.name, self.identity.claims.get("preferred_username", ""))
        short = (str(name).replace("=", ":").rpartition(":")[2].partition("@")[0] for name in names)
        return account not in short or login.shell.rpartition("/")[2] in _NO_SHELLS

    @property
    def is_read_only(self) -> bool:
        return self.token is not None and (self.token.read_only or self.token.metrics)

    @property
    def is_limited(self) -> bool:
        """Whether they came with a token that allows less than their role."""
        return self.is_read_only or self.template_token is not None

    @property
    def template_token(self) -> str | None:
        """For a token for templates, what its jobs are marked with. It reaches no others."""
        if not (self.token and self.token.templates):
            return None
        # A user who was added with such a token has no other, and keeps their jobs with a new one.
        is_added = not (self.token.parent or ":" in self.token.identity)
        return self.token.identity if is_added else self.token.id

    @property
    def permissions(self) -> tuple[Permission, ...]:
        return _PERMISSIONS[Role.OBSERVER if self.is_read_only else self.role]

    def info(self) -> CallerInfo:
        return CallerInfo(
            name=self.name,
            role=self.role,
            accounts=tuple(name for name, login in self.accounts.items() if type(login) is Login),
            permissions=self.permissions,
            templates=self.token.templates if self.token else (),
            token_id=self.token.id if self.token else None,
        )

    def require(self, permission: Permission, action: str) -> None:
        if permission in self.permissions:
            return
        if permission in _PERMISSIONS[self.role]:
            raise NotAuthorized(f"this token is read-only, and cannot {action}")
        if permission is Permission.MANAGE:
            raise NotAuthorized(f"only an administrator may {action}, and {self.name} is not one")
        raise NotAuthorized(f"{self.name} is an observer, and may not {action}")

    def visible_owner(self, config: JobsConfig) -> str | None:
        """Whose jobs they see, as far as their `template_token` allows. None is everyone's."""
        sees_all = (self.role is not Role.USER or config.visible_to_all) and not self.template_token
        return None if sees_all else self.name

    def sees(self, job: JobRecord, config: JobsConfig) -> bool:
        return self.visible_owner(config) is None or self.owns(job)

    def owns(self, job: JobRecord) -> bool:
        return job.owner == self.name and self.template_token in (None, job.template_token)

    def require_own(self, job: JobRecord) -> None:
        """Others may see a job's state. What is in it, and ending it, is for its owner."""
        if self.role is Role.ADMIN:
            return
        if not self.owns(job):
            raise NotAuthorized(f"job {job.id} is {job.owner}'s, and you may only see its state")

    def require_to_steer(self, job: JobRecord) -> None:
        """For all control but a cancel, since that may run the job again or remove its results."""
        if self.template_token:
            raise NotAuthorized("this token can only run templates, and cancel jobs")
        self.require_files_of(job)

    def require_files_of(self, job: JobRecord) -> None:
        """They must still have the job's account, as a stream can be a link to any of its files."""
        if self.role is not Role.ADMIN:
            self.login(None if backend_of(job.account) else job.account)

    def login(self, account: str | None) -> Login:
        """One of their accounts, by default the first. It raises if that may not be used."""
        if not self.accounts:
            raise NotAuthorized(f"{self.name} has no account that may run jobs")
        if (login := self.accounts.get(account or next(iter(self.accounts)))) is None:
            own = " or ".join(self.accounts)
            raise NotAuthorized(f"you may not run as {account}; your jobs run as {own}")
        if isinstance(login, str):
            raise NotAuthorized(login)
        return login

    def require_template(self, job: Job) -> None:
        """If their token is only for some templates, the job must be one of those."""
        if not (self.token and (allowed := self.token.templates)):
            return
        if job.application not in allowed:
            message = f"this token can run only the templates {', '.join(allowed)}"
            raise NotAuthorized(message, ["application"])
        if extra := [
            member.name
            for member in attrs.fields(Job)
            if member.name not in _FIELDS_FOR_TEMPLATES
            and getattr(job, member.name) != codec.default_of(member)
        ]:
            message = f"this token can run only templates, and cannot set {', '.join(extra)}"
            raise NotAuthorized(message, extra)


class Audit(AuditLog):
    def record(self, action: str, caller: Caller | None = None, /, **facts: object) -> None:
        self.add(action, **(who(caller) if caller else {}) | facts)

    def record_all(
        self, action: str, caller: Caller, facts: Iterable[Mapping[str, object]]
    ) -> None:
        self.add_all(action, ({**who(caller), **each} for each in facts))

    @contextlib.contextmanager
    def refusals(self, caller: Caller | None = None, /, **facts: object) -> Iterator[None]:
        """Record a `NotAuthorized` that leaves the block."""
        try:
            yield
        except NotAuthorized as refusal:
            self.record("refused", caller, **facts, reason=str(refusal))
            raise


def who(caller: Caller) -> dict[str, object]:
    return {
        "user": caller.name,
        "identity": caller.identity.name,
        "token": caller.token and caller.token.id,
        "address": caller.address,
        "plugin": caller.plugin,
    }
