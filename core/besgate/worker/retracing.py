"""After a restore: finding out from a job's directory what has become of it since the backup."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

from attrs import frozen

from besgate.worker import job_paths, job_script, roots
from besgate.worker.home import Home, check_not_squatted


@frozen(kw_only=True)
class Trail:
    """Where to begin looking."""

    home: Path
    in_sweep: bool
    attempt: int
    """The first attempt that was not over when the backup was made."""
    is_known: bool
    """The backup has that attempt's id in the scheduler, so it can be left to start."""
    is_new: bool = False
    """It was accepted after the backup. It cannot be submitted again, so it too is left."""


@frozen(kw_only=True)
class Retraced:
    attempt: int = 0
    """The last attempt that has a claim, other than a fence. 0 if none has."""
    holder: str | None = None
    """The native id that holds its claim."""
    tag: str | None = None
    """With no holder, it is that of a new job that may be queued. Without either, nothing that was
    submitted can run any more."""
    reruns: int = 0
    """An upper bound on how often the job was run again before that attempt."""
    doubtful: bool = False
    """The job may have been cancelled since. For a trail that `is_known`: its home is gone."""
    unreadable: str | None = None


_Tags = Mapping[tuple[str, int], str]
"""By the name of a home, and an attempt."""


def retrace_all(trails: Iterable[Trail], site_mode: bool) -> list[Retraced]:
    tags = cache(_submitted_tags)
    return [retrace(trail, site_mode, tags) for trail in trails]


def _submitted_tags(folder: Path, pattern: str) -> _Tags:
    """An attempt that the scheduler has put off gets a new script, so the last counts."""
    scripts = sorted(folder.glob(pattern), key=lambda script: script.stat().st_mtime_ns)
    return {(n, attempt): tag for each in scripts for n, attempt, tag in job_script.tags_in(each)}


def _queued_tag(home: Home, attempt: int, tags: Callable[[Path, str], _Tags]) -> str | None:
    key = home.path.name, attempt
    tag = home.tag(attempt) or tags(home.path, "job.*.sh").get(key)
    if tag or not job_paths.group_of(str(home.path)):
        return tag
    return tags(home.path.parent, f"bg*/{job_script.ARRAY_SCRIPT}").get(key)


def retrace(
    trail: Trail, site_mode: bool, tags: Callable[[Path, str], _Tags] = _submitted_tags
) -> Retraced:
    """An attempt is only made once the one before has its claim, so the claims have no gap."""
    home, attempt, reruns = Home(trail.home), trail.attempt, 0
    try:
        roots.check_not_away(home.path)
        if site_mode:
            check_not_squatted(home.path)
        traces = home.traces(attempt)
        if trail.is_known and not traces.is_claimed:
            return Retraced(
                doubtful=not (home.path.parent if trail.in_sweep else home.path).exists()
            )
        while traces.is_claimed:
            following = attempt + 1 + (home.fences_after(attempt) if traces.holder else 0)
            if not (later := home.traces(following)).is_claimed:
                if traces.holder:  # it may be over, and have been queued again
                    home.fence(following)
                if not (later := home.traces(following)).holder:
                    break
            reruns += bool(traces.holder) + traces.restarts
            attempt, traces = following, later
        was_revoked = traces.revoked
        if not traces.holder:  # the next may be in the scheduler's queue, under a tag that is lost
            attempt += was_revoked
            if trail.is_new and (tag := _queued_tag(home, attempt, tags)):
                return Retraced(attempt=attempt, tag=tag)
            home.take_claim(attempt)
            traces = home.traces(attempt)
        return Retraced(
            attempt=attempt,
            holder=traces.holder,
            tag=traces.holder and _queued_tag(home, attempt, tags),
            reruns=reruns,
            doubtful=was_revoked,
        )
    except OSError as error:
        return Retraced(unreadable=str(error))
