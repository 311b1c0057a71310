"""The installed hooks, through pluggy."""

import contextlib
import logging
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import attrs
import pluggy

from besgate.backend import drivers
from besgate.hookspecs import (
    ActivationFilter,
    Authenticator,
    Context,
    Dialect,
    Element,
    FilterTerm,
    Grant,
    Identity,
    JobExtension,
    Rewrite,
    Site,
    StageIn,
    StagingProtocol,
    StateModel,
    Submitter,
    Sweep,
    Target,
    Translation,
)
from besgate.hookspecs import hooks as specifications
from besgate.model import (
    BesgateError,
    ConfigError,
    Job,
    Launch,
    Resources,
    ServiceUnavailable,
    Trait,
    codec,
)
from besgate.model.codec import suggest

log = logging.getLogger(__name__)

_PLUGINS = "besgate.plugins"
_PLAIN = Launch()
# The hooks that return named objects once, and what those are called.
_NAMED = {
    "state_models": "state model",
    "job_extensions": "job extension",
    "dialects": "script dialect",
    "filter_terms": "filter term",
    "operations": "operation",
    "authenticators": "authenticator",
    "staging_protocols": "staging protocol",
}
# Those that are chained, or give each plugin arguments of its own. pluggy calls all the others.
_CHAINED = ("rewrite", "admit", "admit_sweep")
_ONE_BY_ONE = (*_CHAINED, "configure", "load", "tasks", "remove_user", "stage_in", "rank")
# The hooks that are asked about each job or request, and what an implementation is called.
_OTHERS = {
    "jsdl_filter": "JSDL filter",
    "sweep": "kind of sweep",
    "rewrite": "job rewriter",
    "admit": "admission filter",
    "admit_sweep": "sweep filter",
    "route": "route filter",
    "rank": "ranking of backends",
    "activation_filter": "activation filter",
    "launch": "launch filter",
    "map": "identity map",
    "stage_in": "stage-in filter",
}


@contextlib.contextmanager
def _blaming(entry: EntryPoint) -> Iterator[None]:
    """An error in the block stops the start. One that was not foreseen names the plugin."""
    try:
        yield
    except BesgateError as error:
        raise ConfigError(str(error)) from None
    except Exception as error:
        drivers.failed_to_load(None, entry, error)


class Hooks:
    """The installed plugins, behind a typed method for each hook.

    Until `configure` is called it has only what needs no settings, which is all a worker needs.
    """

    def __init__(self) -> None:
        # A driver's own plugin has the driver's name, and comes before any that a site adds.
        installed = entry_points()  # only once, as it is slow
        own = installed.select(group=drivers.GROUP).names
        self.entries = sorted(
            installed.select(group=_PLUGINS),
            key=lambda e: (not e.module.startswith("besgate."), e.name not in own, e.name),
        )
        self._plugins: dict[int, tuple[EntryPoint, object]] = {}
        self._alone: dict[int, pluggy.HookRelay] = {}
        self._named: dict[str, dict[str, tuple[Any, EntryPoint]]] = {hook: {} for hook in _NAMED}
        for entry in self.entries:
            with _blaming(entry):
                self._add(entry, entry.load())
        self._register()

    def configure(
        self,
        tables: Mapping[str, Mapping[str, Any]],
        base: Path,
        file_systems: Sequence[str],
        state_model: str,
    ) -> None:
        configurable = [entry.name for entry, _ in self._calls.get("configure", ())]
        for name in tables.keys() - set(configurable):
            hint = suggest(name, configurable)
            raise ConfigError(f"plugins: none named {name!r} that takes settings is here; {hint}")
        model = self.state_model(state_model)
        for entry, call in list(self._calls.get("configure", ())):
            site = Site(
                base=base,
                file_systems=file_systems,
                state_model=model,
                name=entry.name,
                table=tables.get(entry.name, {}),
                extensions=partial(self._offers, "job_extensions"),
            )
            with _blaming(entry):
                if (configured := _invoke(call, site=site)) is not None:
                    self._add(entry, configured)
        self._register()

    def load(self, check: Callable[[Job], None], *, again: bool = False) -> None:
        """Have the plugins read their files. If that fails `again`, they keep what they had."""
        for entry, call in self._calls.get("load", ()):
            try:
                with _blaming(entry):
                    _invoke(call, check=check)
            except ConfigError as error:
                if not again:
                    raise
                log.error("the plugin %s keeps what it had: %s", entry.name, error)
            else:
                log.log(logging.INFO if again else logging.DEBUG, "%s has reloaded", entry.name)

    def _add(self, entry: EntryPoint, plugin: object) -> None:
        """It is checked alone, so that a fault can name it."""
        (alone := _new_manager()).register(plugin)
        alone.check_pending()  # a misspelt hook would otherwise never be called
        self._plugins[id(plugin)] = entry, plugin  # by id, as it need not be hashable
        self._alone[id(plugin)] = alone.hook
        for caller in alone.get_hookcallers(plugin) or ():
            hook, (call,) = caller.name.removeprefix("besgate_"), caller.get_hookimpls()
            if hook in (*_ONE_BY_ONE, *_NAMED) and (call.wrapper or call.hookwrapper):
                raise ValueError(f"{caller.name} is called plugin by plugin, and takes no wrapper")
            for offer in _invoke(call) if hook in _NAMED else ():
                self._offer(hook, offer, entry)

    def _register(self) -> None:
        """pluggy calls the last that was registered first, so they go in from the last."""
        self._manager = _new_manager()
        in_order = sorted(self._plugins.values(), key=lambda pair: self.entries.index(pair[0]))
        for entry, plugin in reversed(in_order):
            self._manager.register(plugin, f"{entry.name} {id(plugin)}")
        self._calls = {
            name.removeprefix("besgate_"): [
                (self._plugins[id(c.plugin)][0], c) for c in calls[::-1]
            ]
            for name, caller in vars(self._manager.hook).items()
            if (calls := caller.get_hookimpls())
        }
        self.job_extensions: Sequence[JobExtension[Any]] = self._offers("job_extensions")
        self.dialects: Sequence[Dialect] = self._offers("dialects")
        self.filter_terms: Sequence[FilterTerm] = self._offers("filter_terms")
        protocols: Sequence[StagingProtocol] = self._offers("staging_protocols")
        self.staging_protocols = {protocol.name: protocol for protocol in protocols}
        self.operations = [(e.name, offer) for offer, e in self._named["operations"].values()]
        """Each with its plugin's name."""
        self.gates_jobs = "activation_filter" in self._calls
        self.has_foreign_map = any(entry.name != "map" for entry, _ in self._calls.get("map", ()))

    def unread_fields(self, *skipped: str) -> tuple[set[str], set[str]]:
        """A job's own values that no other hook reads, unless it has a field of the second set."""
        hooks = [
            h for name, h in vars(self._manager.hook).items() if h.spec and name not in skipped
        ]
        readers = [c.function for h in hooks if "job" in h.spec.argnames for c in h.get_hookimpls()]
        every = set(Job.fields_with(Trait.OWN_VALUE))
        unread = every.difference(*(getattr(each, "reads", every) for each in readers))
        return unread, {name for each in readers for name in getattr(each, "reads_all_with", ())}

    def _offer(self, hook: str, offer: Any, entry: EntryPoint) -> None:
        name = offer.key if hook == "filter_terms" else offer.name
        if name in self._named[hook]:
            other = self._named[hook][name][1].name
            raise ValueError(f"{other!r} already has a {_NAMED[hook]} {offer.name!r}")
        if hook == "state_models" and not re.fullmatch(
            r"[A-Za-z][\w+.-]*:[^\s<>{}]+", offer.namespace
        ):
            raise ValueError(f"the namespace {offer.namespace!r} is not a URI")
        if hook == "authenticators" and not re.fullmatch(r"(?!token$)[a-z][a-z0-9_-]*", name):
            raise ValueError(f"{name!r} cannot be an authenticator's name")
        self._named[hook][name] = offer, entry

    def _offers(self, hook: str) -> list[Any]:
        return [offer for offer, _ in self._named[hook].values()]

    def extensions_of(self, plugin: str) -> set[str]:
        return {name for name, (_, e) in self._named["job_extensions"].items() if e.name == plugin}

    def tables_for_workers(
        self, tables: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Mapping[str, Any]]:
        """Of the plugins that run there, and no others: a worker's user can read them."""
        return {e.name: tables.get(e.name, {}) for e, _ in self._calls.get("stage_in", ())}

    def stage_in(self, tables: Mapping[str, Mapping[str, Any]], **fields: Any) -> bool:
        for entry, call in self._calls.get("stage_in", ()):
            settings = partial(codec.load, dict(tables.get(entry.name, {})))
            if _invoke(call, transfer=StageIn(**fields, settings=settings)):
                return True
        return False

    def state_model(self, name: str) -> StateModel:
        if name not in (models := self._named["state_models"]):
            raise ConfigError(f"state_model: {name!r} is unknown; {suggest(name, models)}")
        model: StateModel = models[name][0]
        return model

    def authenticators(self, names: Sequence[str], own: Authenticator) -> list[Authenticator]:
        """`own` is the one for the service's tokens, which needs the store that no plugin has."""
        known = {each.name: each for each in (own, *self._offers("authenticators"))}
        for name in set(names) - known.keys():
            raise ConfigError(
                f"server.authenticators: {name!r} is unknown; {suggest(name, known)} (besgate-auth "
                "has pam, and one for each table in plugins.oidc)"
            )
        return [known[name] for name in names]

    def _ask(self, hook: str, /, **arguments: object) -> list[Any]:
        """Each plugin's answer, other than None."""
        if hook not in self._calls:
            return []
        with _FailingTheRequest(hook):
            return list(getattr(self._manager.hook, f"besgate_{hook}")(**arguments))

    def _ask_for_lists(self, hook: str, /, **arguments: object) -> list[Any]:
        with _FailingTheRequest(hook):  # a generator fails only now
            return [member for answer in self._ask(hook, **arguments) for member in answer]

    def map(self, identity: Identity) -> list[Grant]:
        return self._ask_for_lists("map", identity=identity)

    def factory_attributes(self) -> list[Element]:
        return self._ask_for_lists("factory_attributes")

    def counted_licences(self) -> set[str]:
        return set(self._ask_for_lists("counted_licences"))

    def sweep(self, definition: Element | None = None, job: Job | None = None) -> Sweep | None:
        return next(iter(self._ask("sweep", definition=definition, job=job)), None)

    def rewrite(self, job: Job, target: Target) -> Rewrite:
        done = Rewrite(job)
        with _FailingTheRequest("rewrite"):
            for _, call in self._calls.get("rewrite", ()):
                if new := _invoke(call, job=done.job, target=target, dialects=self.dialects):
                    done = Rewrite(new.job, done.notices + new.notices, done.steps + new.steps)
        return done

    def admit(self, job: Job, submitter: Submitter, complete: Callable[[Job], Job]) -> Job:
        """`complete` adds the site's defaults, once the first plugin has had its say."""
        with _FailingTheRequest("admit"):
            for position, (_, call) in enumerate(self._calls.get("admit", ())):
                job = complete(job) if position else job
                job = _invoke(call, job=job, submitter=submitter, counted=self.count(job)) or job
        return job

    def admit_sweep(
        self, members: Sequence[Job], is_array: bool, in_turn: bool
    ) -> Iterator[tuple[int, Job]]:
        """The members that get other targets, by index. The next plugin is to see those."""
        with _FailingTheRequest("admit_sweep"):
            for _, call in self._calls.get("admit_sweep", ()):
                answer = _invoke(call, members=members, is_array=is_array, in_turn=in_turn)
                for index, targets in (answer or {}).items():
                    pairs = zip((job := members[index]).staging, targets, strict=True)
                    yield index, job.changed(staging=[attrs.evolve(e, target=t) for e, t in pairs])

    def count(self, job: Job) -> Resources:
        """The job's resources, with what its native options add."""
        return next(iter(self._ask("count", job=job) if job.native else ()), job.resources)

    def confines(self, submitter: Submitter) -> str | None:
        """Why a plugin says that it confines them. For those that do not say, see `probe`."""
        return next(filter(None, self._ask("confines", submitter=submitter)), None)

    def probe(
        self, job: Job, target: Target, submitter: Submitter
    ) -> Iterator[Job | Launch | BesgateError]:
        """What each plugin that does not say whom it confines makes of the job. Each is asked
        alone, so that one's refusal hides no other's."""
        asked = {"job": job, "target": target, "submitter": submitter}
        asked |= {"counted": job.resources, "translation": Translation()}
        for hook in ("admit", "launch"):
            for _, call in self._lacking("confines", hook):
                alone = getattr(self._alone[id(call.plugin)], f"besgate_{hook}")
                try:
                    with _FailingTheRequest(hook):
                        yield from alone(**asked)
                except BesgateError as refusal:
                    yield refusal

    def limits(self, job: Job, submitter: Submitter) -> str | None:
        """Which limit applies to an admitted job."""
        for entry, _ in self._lacking("limits", "activation_filter"):
            return f"the plugin {entry.name} decides when jobs may start"
        return next(filter(None, self._ask("limits", job=job, submitter=submitter)), None)

    def _lacking(self, missing: str, hook: str) -> list[tuple[EntryPoint, pluggy.HookImpl]]:
        """The implementations of one hook, by the plugins that lack another."""
        others = {entry.name for entry, _ in self._calls.get(missing, ())}
        return [pair for pair in self._calls.get(hook, ()) if pair[0].name not in others]

    def route(self, job: Job, target: Target, submitter: Submitter, is_choice: bool) -> float:
        answers = self._ask(
            "route", job=job, target=target, submitter=submitter, is_choice=is_choice
        )
        with _FailingTheRequest("route"):
            return sum(map(float, answers))

    def rank(self, names: Collection[str], **asked: object) -> Mapping[str, str]:
        with _FailingTheRequest("rank"):
            for _, call in self._calls.get("rank", ()):
                if ranking := dict(_invoke(call, **asked) or {}):
                    if ranking.keys() != set(names):
                        raise ValueError(f"it must name {', '.join(names)}")
                    return ranking
        return dict.fromkeys(names, "not ranked")

    def activation_filters(self) -> list[ActivationFilter]:
        return list(self._manager.hook.besgate_activation_filter())

    def launch(
        self, job: Job, target: Target, submitter: Submitter, translation: Translation
    ) -> Launch:
        asked = {"job": job, "target": target, "submitter": submitter, "translation": translation}
        if not (shares := list(filter(None, self._ask("launch", **asked)))):
            return _PLAIN
        return Launch(
            launcher=[word for share in shares for word in share.launcher],
            sandbox=[word for share in shares for word in share.sandbox],
            container=[word for share in shares for word in share.container],
            feeder=next((share.feeder for share in shares if share.feeder), ()),
        )

    def tasks(self, context: Callable[[str], Context]) -> list[Callable[[], Awaitable[None]]]:
        """`context` takes a plugin's name."""
        calls = self._calls.get("tasks", ())
        return [task for e, call in calls for task in _invoke(call, context=context(e.name))]

    async def remove_user(self, is_theirs: Callable[[str], bool]) -> None:
        """A plugin's own fault must not keep the others from their part."""
        for entry, call in self._calls.get("remove_user", ()):
            try:
                await _invoke(call, is_theirs=is_theirs)
            except ServiceUnavailable:
                raise
            except Exception:
                log.exception("the plugin %s has failed to remove a user", entry.name)

    def translate(self, job: Job, target: Target) -> Translation:
        """What all the JSDL filters make of a job, together."""
        shares = list(filter(None, self._ask("jsdl_filter", job=job, target=target)))
        with _FailingTheRequest("jsdl_filter"):
            return Translation(
                options={key: value for share in shares for key, value in share.options.items()},
                honoured=frozenset().union(*(share.honoured for share in shares)),
                slots=next((share.slots for share in reversed(shares) if share.slots), 1),
                vetted=frozenset().union(*(share.vetted for share in shares)),
                harmless=frozenset().union(*(share.harmless for share in shares)),
            )

    def provided(self) -> Iterator[tuple[EntryPoint, str, str]]:
        """Each thing that a plugin provides: its kind, and its name."""
        for hook, kind in _OTHERS.items():
            yield from ((entry, kind, entry.name) for entry, _ in self._calls.get(hook, ()))
        for hook, kind in _NAMED.items():
            yield from ((entry, kind, offer.name) for offer, entry in self._named[hook].values())


def _new_manager() -> pluggy.PluginManager:
    (manager := pluggy.PluginManager("besgate")).add_hookspecs(specifications)
    return manager


def _invoke(call: pluggy.HookImpl, **arguments: object) -> Any:
    """As pluggy would, which lets a plugin leave out the arguments that it does not need."""
    return call.function(*(arguments[name] for name in call.argnames))


@attrs.define
class _FailingTheRequest:
    """A plugin's own fault fails only this request, and says what kind of plugin it was."""

    hook: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, BesgateError):
            kind = _OTHERS.get(self.hook, f"{self.hook} hook")
            raise BesgateError(f"a plugin's {kind} failed: {error!r}") from error
