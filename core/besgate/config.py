"""The service's configuration: one TOML file, in which every key has a default."""

import ipaddress
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
from attrs import field, frozen
from attrs.validators import ge, gt, le, lt, optional

from besgate.backend import Backend, drivers
from besgate.hookspecs.staging import StagingConfig
from besgate.model import Bytes, ConfigError, Duration, InvalidRequest, checks, codec, own_files
from besgate.registry import Hooks

SITE_STATE = Path("/var/lib/besgate")

_OWN_RERUNS = 1000
_DAY = 86400.0
_FOREVER = 1000 * 365 * _DAY  # keeps every date within what `datetime` can hold
_NOT_A_KEY = {"is_key": False}


def for_account(written: str, account: str, home: str) -> Path:
    """A configured path in which `~` and `{account}` stand for each user's own."""
    path = Path(written.replace("{account}", account))
    return Path(home, *path.parts[1:]) if path.parts[0] == "~" else path


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


_public_url = checks.rule(
    re.compile(r"https?://[^\s&?#<>]+").fullmatch,
    "{!r} must have the form https://HOST[:PORT][/PATH]",
)
_log_level = checks.rule(
    lambda level: level in ("info", "warning", "error"), "{!r} must be info, warning or error"
)
# With a stray @ or /, libpq would take a part of the password for a name, and quote that.
_database_url = checks.rule(
    re.compile(r"postgres(ql)?://([^@/\0]*@)?[^@\0]*").fullmatch,
    "must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any other @ written as "
    "%40, and a / in the password as %2F",
)


def _proxies(_: object, __: object, proxies: tuple[str, ...]) -> None:
    for proxy in proxies:
        try:
            if not re.fullmatch(r"unix:\S+", proxy):
                ipaddress.ip_network(proxy)
        except ValueError:
            raise ValueError(
                f"proxies: {proxy!r} is not an address, a network such as 10.1.0.0/16, or "
                "unix:ACCOUNT"
            ) from None


def _mount_points(_: object, __: object, mounts: Mapping[str, str]) -> None:
    for name, path in mounts.items():
        if not (re.fullmatch(r"[A-Za-z_][\w.-]*", name) and path.startswith("/")):
            raise ValueError(f"file_systems needs NAME = an absolute path, not {name} = {path!r}")


def _roots(_: object, __: object, roots: tuple[str, ...]) -> None:
    for root in roots:
        if not (root == "~" or root.startswith(("/", "~/"))):
            raise ValueError(f"roots: {root!r} must be ~, or begin with ~/ or /")
        if ".." in root.split("/") or not root.isprintable():
            raise ValueError(f"roots: {root!r} must be printable, and have no `..`")
        if re.search(r"[{}*$]", root.replace("{account}", "")):
            raise ValueError(f"roots: {root!r} can have no pattern or variable but {{account}}")


@frozen(kw_only=True)
class PostgresqlConfig:
    url: str = field(validator=_database_url, repr=False)
    """A libpq URL. For a Unix socket: `postgresql:///besgate?host=/run/postgresql`."""
    lease: Duration = field(default=5.0, validator=[ge(1), le(3600)])
    """How long a replica may be silent before another takes over."""

    @property
    def has_password(self) -> bool:
        return bool(re.search(r"://[^@/:]*:[^@/]+@|[?&](ssl)?password=", self.url))


@frozen(kw_only=True)
class ServerConfig:
    name: str = field(default="besgate", validator=checks.names)
    """What the service calls itself to its clients."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs `certificate` or `proxies`."""
    port: int = field(default=8642, validator=[ge(0), le(65535)])
    """0 picks a free one."""
    socket: Path | None = None
    """A Unix socket to listen on as well."""
    url: str | None = field(default=None, validator=_public_url)
    """The service's address as replies give it. By default, the one that the client used."""
    max_request_size: Bytes = field(default=8 * 1024 * 1024, validator=gt(0))
    """Of a request's body, except for an upload."""
    client_timeout: Duration = field(default=30.0, validator=gt(0))
    """How long a client may be silent within a request."""
    stop_timeout: Duration = field(default=10.0, validator=[gt(0), le(_DAY)])
    """How long a stop waits for the requests and submissions that are under way."""
    log_level: str = field(default="info", validator=_log_level)
    """`info`, `warning` or `error`."""
    stop_when_idle: Duration | None = field(default=None, validator=optional(ge(1)))
    """Exit after this long with no client and no unfinished job."""
    authenticators: tuple[str, ...] = ("token", "x509", "unix")
    """The ways to log in that are turned on."""
    certificate: Path | None = None
    """The host's certificate with its chain, as PEM. It turns on TLS."""
    key: Path | None = None
    """The certificate's private key, unless that is in the same file."""
    client_ca: Path | None = None
    """The authorities of clients' certificates: a PEM file, or a directory of hashed names."""
    check_crls: bool = False
    """Whether each authority must have a current revocation list there. Lists always count."""
    proxies: tuple[str, ...] = field(default=(), validator=_proxies)
    """Whose forwarded headers to believe: addresses, networks, or `unix:ACCOUNT`."""
    certificate_header: str | None = None
    """The header in which a proxy passes on a client's certificate, as URL-encoded PEM."""
    login_nodes: tuple[str, ...] = field(default=(), validator=checks.names)
    """Other machines that count as the cluster itself, by patterns for what `hostname` prints."""

    def __attrs_post_init__(self) -> None:
        for key, needed in (
            ("key", "certificate"),
            ("client_ca", "certificate"),
            ("check_crls", "client_ca"),
            ("certificate_header", "proxies"),
        ):
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"{key} has no effect without {needed}")
        if not (self.certificate or self.proxies or _is_loopback(self.host)):
            raise ValueError(
                f"host {self.host!r} is not a loopback address, and without TLS every credential "
                "would cross the network in clear; set certificate and key, or proxies"
            )


@frozen(kw_only=True)
class SiteConfig:
    min_uid: int = field(default=1000, validator=gt(0))
    """An account with a lower uid is the system's, and may run no job."""
    group: str | None = None
    """Only members of this Unix group may run jobs."""
    recheck_interval: Duration = field(default=10.0, validator=gt(0))
    """How often an account is checked again for whether it may run jobs."""
    max_workers: int = field(default=100, validator=gt(0))
    """The most users' workers that the front, and the engine, each keep at once."""
    worker_idle_timeout: Duration = field(default=120.0, validator=gt(0))
    """How long a user's worker stays with nothing to do."""


@frozen(kw_only=True)
class LimitsConfig:
    requests_per_second: float = field(default=500.0, validator=gt(0))
    """For each user but administrators, with bursts of ten seconds' worth. Control has as
    many again."""
    connections: int = field(default=1000, validator=gt(0))
    """For each user but administrators. Behind a proxy or portal, it counts open requests.
    Control has as many again."""
    unfinished_jobs: int = field(default=200_000, validator=gt(0))
    """The most unfinished jobs of one user. Each member of a sweep counts."""
    jobs_per_request: int = field(default=100_000, validator=gt(0))
    """The most members of one sweep, and the most jobs in one request."""
    failed_logins_per_minute: int = field(default=20, validator=gt(0))
    """By address, and for passwords also by user name. Beyond it, no password is checked."""
    token_lifetime: Duration = field(default=30 * _DAY, validator=[gt(0), lt(_FOREVER)])
    """The longest life of a token that a user asks for."""


@frozen(kw_only=True)
class FilesConfig:
    roots: tuple[str, ...] = field(default=("~",), validator=_roots)
    """Where users may work with files without a job. `~` and `{account}` are each one's own."""


@frozen(kw_only=True)
class JobsConfig:
    directory: Path | None = None
    """Where each job gets its own directory. By default, `jobs` in the state directory."""
    keep_for: Duration = field(default=30 * _DAY, validator=[gt(0), lt(_FOREVER)])
    """How long after its end a job's record and inputs are removed."""
    remove_results: bool | None = None
    """Whether what it made and did not deliver goes too. By default, only on shared accounts."""
    give_up_after: Duration = field(default=90 * _DAY, validator=[gt(0), lt(_FOREVER)])
    """A job that is unfinished this long after it was accepted fails, as `time_limit`."""
    max_reruns: int = field(default=3, validator=ge(0))
    """How many times a `rerunnable` job is run again."""
    state_model: str = "smoa"
    """Which sub-states jobs show: `smoa`, `gfd135`, or a plugin's."""
    default_backend: str | None = None
    """Turns routing off: this backend gets every job that names none."""
    visible_to_all: bool = False
    """Whether every user can see every job's status."""
    disabled_terms: tuple[str, ...] = ()
    """Filter terms to refuse, such as `NodeStatus`."""


@frozen(kw_only=True)
class Config:
    state: Path = field(factory=own_files.default_state_directory)
    """The directory of the database, the audit log and, by default, the jobs."""
    postgresql: PostgresqlConfig | None = None
    server: ServerConfig = ServerConfig()
    site: SiteConfig = SiteConfig()
    limits: LimitsConfig = LimitsConfig()
    staging: StagingConfig = StagingConfig()
    files: FilesConfig = FilesConfig()
    jobs: JobsConfig = JobsConfig()
    backends: Mapping[str, Mapping[str, Any]] = field(factory=lambda: {"local": {}})
    """Each table as it was written. Only its driver knows the keys: see `open_backend`."""
    plugins: Mapping[str, Mapping[str, Any]] = field(factory=dict)
    file_systems: Mapping[str, str] = field(factory=dict, validator=_mount_points)
    """Mount points on the nodes, by JSDL's names: `{ SCRATCH = "/scratch/{account}" }`."""

    base: Path = field(default=Path(), metadata=_NOT_A_KEY)
    """The file's directory, where relative paths start."""
    for_oneself: bool = field(default=False, metadata=_NOT_A_KEY)
    """Whether the service is one person's, and by default allows what their shell would."""
    service_user: str | None = field(default=None, metadata=_NOT_A_KEY)
    """From the command line. It turns on site mode."""
    lease_directory: Path | None = field(default=None, metadata=_NOT_A_KEY)
    """Of the state lease that this service holds, if other hosts may see the state."""

    @property
    def site_mode(self) -> bool:
        return self.service_user is not None

    @property
    def database(self) -> Path:
        return (self.lease_directory or self.state) / "besgate.db"

    @property
    def store(self) -> Path | PostgresqlConfig:
        return self.postgresql or self.database

    def job_root(self, account: str, home: str) -> Path:
        return for_account(str(self.jobs.directory or self.state / "jobs"), account, home)

    @cached_property
    def default_backend(self) -> str:
        return self.routed_backends[0]

    @cached_property
    def routed_backends(self) -> list[str]:
        """Those that can get a job that names none."""
        if self.jobs.default_backend:
            return [self.jobs.default_backend]
        return [name for name, table in self.backends.items() if table.get("routed", True)]

    @property
    def file_system_names(self) -> list[str]:
        return sorted({"HOME", "ROOT", "TMP", "SCRATCH", *self.file_systems})

    def open_hooks(self) -> Hooks:
        hooks = Hooks()
        hooks.configure(self.plugins, self.base, self.file_system_names, self.jobs.state_model)
        return hooks

    def driver(self, backend: str) -> str:
        return drivers.driver_name(backend, self.backends[backend])

    def open_backend(self, name: str) -> Backend[Any]:
        return drivers.open_backend(name, self.backends[name])


def load_config(
    path: Path | None = None,
    *,
    state: Path | None = None,
    port: int | None = None,
    driver: str | None = None,
    service_user: str | None = None,
    for_oneself: bool = False,
) -> Config:
    """Read and check the file. The keyword arguments are the command line's, and win over it.

    A service `for_oneself` has no other users, and by default allows what a shell would.
    """
    try:
        written = codec.read_toml(path) if path else {}
        _check_keys(written)
        config = codec.load(written, Config)
        if service_user is not None:
            config = _for_a_site(attrs.evolve(config, service_user=service_user), written)
        base = path.absolute().parent if path else Path.cwd()
        config = attrs.evolve(_anchored(config, base), base=base)
        if state is not None:
            config = attrs.evolve(config, state=state.absolute())
        if port is not None:
            config = attrs.evolve(config, server=attrs.evolve(config.server, port=port))
        if driver is not None:
            config = _defaulting_to(config, driver, keep_others=path is not None)
        if for_oneself:
            config = _for_oneself(config, written)
        _check_backends(config)
    except InvalidRequest as error:
        raise ConfigError(f"{path}: {error}" if path else str(error)) from None
    return config


def _check_keys(written: dict[str, Any]) -> None:
    """`Config` also has fields that the file cannot set, and a hint must not offer those."""
    if "service_user" in written:
        raise InvalidRequest("service_user is not a key, but the flag --service-user")
    known = set(codec.keys(Config))
    for key in sorted(written.keys() - known):
        raise InvalidRequest(f"unknown key {key!r:.80}; {codec.suggest(key[:80], known)}")


def _for_a_site(config: Config, written: dict[str, Any]) -> Config:
    directory = config.jobs.directory or Path("~/.besgate/jobs")
    if directory.parts[:1] != ("~",) and "{account}" not in str(directory):
        raise InvalidRequest(
            "jobs.directory: at a site each account needs its own, so begin it with ~/ or put "
            "{account} in it"
        )
    return attrs.evolve(
        config,
        state=config.state if "state" in written else SITE_STATE,
        server=attrs.evolve(config.server, socket=config.server.socket or own_files.SITE_SOCKET),
        jobs=attrs.evolve(config.jobs, directory=directory),
        # Jobs on the login node itself are for the administrator to allow.
        backends=config.backends if "backends" in written else {},
    )


def _for_oneself(config: Config, written: dict[str, Any]) -> Config:
    reruns = config.jobs.max_reruns if "max_reruns" in written.get("jobs", ()) else _OWN_RERUNS
    return attrs.evolve(config, jobs=attrs.evolve(config.jobs, max_reruns=reruns), for_oneself=True)


def _anchored(table: Any, base: Path) -> Any:
    """With each relative path made absolute, in its tables too."""
    changes: dict[str, Any] = {}
    for key, value in attrs.asdict(table, recurse=False).items():
        if attrs.has(type(value)):
            changes[key] = _anchored(value, base)
        # In `jobs.directory`, `~` is the home of the account that a job runs as.
        elif isinstance(value, Path) and (key, value.parts[:1]) != ("directory", ("~",)):
            try:
                changes[key] = base / value.expanduser()
            except RuntimeError:
                raise InvalidRequest(f"{value}: there is no such home directory") from None
    return attrs.evolve(table, **changes)


def _defaulting_to(config: Config, driver: str, keep_others: bool) -> Config:
    backends = dict(config.backends) if keep_others else {}
    name = next((name for name in backends if config.driver(name) == driver), driver)
    backends.setdefault(name, {})
    jobs = attrs.evolve(config.jobs, default_backend=name)
    return attrs.evolve(config, backends=backends, jobs=jobs)


def _check_backends(config: Config) -> None:
    if not config.backends:
        raise InvalidRequest(
            "backends: there must be at least one: your scheduler's, or else [backends.local]"
        )
    if not config.routed_backends:
        raise InvalidRequest("backends: at least one must be routed")
    if (default := config.default_backend) not in config.backends:
        hint = codec.suggest(default, config.backends)
        raise InvalidRequest(f"jobs.default_backend: there is no backend {default!r}; {hint}")
    for name in config.backends:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
            raise InvalidRequest(f"backends: {name!r} is not a name of letters, digits and _.-")
        for system in config.open_backend(name).settings.file_systems or ():
            if system not in config.file_system_names:
                hint = codec.suggest(system, config.file_system_names)
                raise InvalidRequest(f"backends.{name}.file_systems: no {system!r}; {hint}")


def check_files(config: Config) -> None:
    """Those that grant access. TLS and the plugins check their own, whenever they read them."""
    state, staging = config.state, config.staging
    for path in (state, config.database, state / "secret.key", state / "audit.log"):
        own_files.check_trusted(path, entries=False)
    for path in filter(None, (staging.ca, staging.known_hosts, staging.commands)):
        own_files.check_trusted(path, entries=path != staging.commands)
