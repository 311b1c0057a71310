"""From a job's resources to its backend's native options. Nothing that it asks for is dropped."""

from collections.abc import Iterator, Mapping, Set
from typing import NoReturn

import attrs

from besgate.hookspecs import Translation
from besgate.hookspecs.as_written import AS_WRITTEN, without_written
from besgate.model import Job, UnsupportedFeature, codec
from besgate.registry import Hooks
from besgate.service.admission.backends import ConfiguredBackend
from besgate.worker.forwarding import options_of

_MAX_PROBLEMS = 10


def translate(
    job: Job,
    backend: ConfiguredBackend,
    hooks: Hooks,
    counted_licences: Set[str],
    for_oneself: bool,
) -> Translation:
    """The scheduler never hears of `counted_licences`, as a plugin hands those out itself.

    A service `for_oneself` also passes native options that no driver has vetted.
    """
    target = backend.target
    if problems := list(_native_problems(job, backend)):
        raise UnsupportedFeature("; ".join(problems[:_MAX_PROBLEMS]), ["native"])
    if (licences := job.resources.licences).keys() & counted_licences:
        others = {name: n for name, n in licences.items() if name not in counted_licences}
        job = attrs.evolve(job, resources=attrs.evolve(job.resources, licences=others))
    wanted = job.resources.requested() | ({"native"} if any(job.native.values()) else set())
    if target.forwards:
        translation = Translation(options=options_of(job.resources), honoured=wanted)
    else:
        translation = hooks.translate(job, target)
    if unhonoured := sorted(wanted - translation.honoured - {"named"}):
        raise UnsupportedFeature(f"backend {target.name!r} has no such feature", unhonoured)
    is_by_default = backend.settings.allow_native is None and not for_oneself
    if is_by_default and (unvetted := native_names(job) - translation.vetted):
        refuse_native(unvetted, f"backend {target.name!r} does not check what they do")
    if target.forwards:
        return translation
    options = _with_named(translation.options, job.resources.named, backend)
    return attrs.evolve(translation, options={**options, **backend.settings.options})


def native_names(job: Job) -> set[str]:
    return {name for options in job.native.values() for name in options} - {AS_WRITTEN}


def refuse_native(names: Set[str], reason: str) -> NoReturn:
    """For options that only the site's `allow_native` could let pass."""
    listed = ", ".join(f"{name!r:.80}" for name in sorted(names)[:_MAX_PROBLEMS])
    raise UnsupportedFeature(
        f"{listed} {'are' if len(names) > 1 else 'is'} not among the native options that the site "
        f"allows, as {reason} (allow_native is not set)",
        ["native"],
    )


def _native_problems(job: Job, backend: ConfiguredBackend) -> Iterator[str]:
    target, allowed = backend.target, backend.settings.allow_native or ()
    for driver, options in without_written(job).native.items():
        for option in options:
            if driver != target.driver and not target.forwards:
                yield f"{option!r} is for {driver}, but backend {target.name!r} is {target.driver}"
            elif not backend.settings.allows_native(option):
                yield (
                    f"{option!r} is not among the native options that the site allows "
                    f"(allow_native: {', '.join(allowed) or 'none'})"
                )


def _with_named(
    options: Mapping[str, str], named: Mapping[str, str], backend: ConfiguredBackend
) -> dict[str, str]:
    """Add the site's options for each named resource. One that is set already becomes a list."""
    options, known = dict(options), backend.settings.named_resources
    for name, value in named.items():
        if name not in known:
            hint = codec.suggest(name, known)
            message = f"backend {backend.target.name!r} has no resource {name!r}; {hint}"
            raise UnsupportedFeature(message, ["named"])
        for key, pattern in known[name].items():
            options[key] = ",".join(filter(None, (options.get(key), pattern.replace("{}", value))))
    return options
