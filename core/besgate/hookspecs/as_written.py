"""Giving a scheduler the request for CPUs and memory in its script's own words.

The fields count a request, but options made from them would spell out what the script left to the
site's defaults. So a dialect also keeps the words, as the native option `as_written`, and its JSDL
filter passes them on for as long as they say what the fields say. A job under a limit loses them,
since it must get no more than was counted. Admission filters never see them.
"""

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from besgate.hookspecs.filters import Target
from besgate.hookspecs.script_draft import ScriptDraft
from besgate.model import InvalidRequest, Job, Resources, UnsupportedFeature
from besgate.model.resources import with_totals

AS_WRITTEN = "as_written"


def keep_as_written(draft: ScriptDraft, options: Mapping[str, str]) -> None:
    """For `Dialect.finish`. The options are named as the JSDL filter has them."""
    if draft.settings:
        draft.native[AS_WRITTEN] = shlex.join(f"{name}={text}" for name, text in options.items())


def without_written(job: Job) -> Job:
    """The job, to be translated from its fields alone."""
    if not any(AS_WRITTEN in options for options in job.native.values()):
        return job
    native = {
        driver: {name: text for name, text in options.items() if name != AS_WRITTEN}
        for driver, options in job.native.items()
    }
    return attrs.evolve(job, native={driver: each for driver, each in native.items() if each})


def with_written(job: Job, source: Job, driver: str) -> Job:
    """The job, with what that driver's dialect has kept in `source`."""
    if (text := source.native.get(driver, {}).get(AS_WRITTEN)) is None:
        return job
    options = {**job.native.get(driver, {}), AS_WRITTEN: text}
    return attrs.evolve(job, native={**job.native, driver: options})


def options_as_written(
    job: Job,
    target: Target,
    *,
    groups: Sequence[Collection[str]],
    read: Callable[[Mapping[str, str], ScriptDraft], None],
    translate: Callable[[Job], Mapping[str, str]],
) -> dict[str, str]:
    """For a JSDL filter: what `translate` makes of the job, with the options that its dialect kept.

    Each of the `groups` has the names of options that stand or fall together. They stand if the
    job that `read` makes of the kept options is translated alike.
    """
    options = dict(translate(without_written(job)))
    if (text := job.native.get(target.driver, {}).get(AS_WRITTEN)) is None:
        return options
    draft = ScriptDraft(job=Job("true"), settings=target.settings)
    try:
        written = dict(word.partition("=")[::2] for word in shlex.split(text))
        read(written, draft)
        resources = with_totals(Resources(**draft.resources))
        alike = translate(Job("true", resources=resources, native={target.driver: draft.native}))
    except (ValueError, InvalidRequest) as error:
        raise UnsupportedFeature(f"{AS_WRITTEN!r} is not a request: {error}", ["native"]) from None
    for names in groups:
        if all(options.get(name) == alike.get(name) for name in names):
            options = {name: value for name, value in options.items() if name not in names}
            options |= {name: value for name, value in written.items() if name in names}
    return options
