"""Removing jobs' directories, wholly or but for their results, and never from under another job."""

import asyncio
from collections.abc import Iterable, Mapping
from urllib.parse import unquote, urlsplit

from besgate.model.paths import group_of
from besgate.process.pool import Worker
from besgate.store import Store
from besgate.worker import directories


async def users_of(
    store: Store, worker: Worker, account: str, homes: Iterable[str]
) -> Mapping[str, int]:
    """For each job directory that an unfinished job links to, stages with or runs in, such a job.
    They are closed to other accounts."""
    used = await asyncio.to_thread(_paths_in_use, store, account)
    return await worker.call(directories.users_of, tuple(homes), used) if used else {}


def _paths_in_use(store: Store, account: str) -> dict[str, int]:
    used = store.jobs.foreign_directories(account)
    for job_id, staging in store.jobs.local_staging(account):
        for uri in {entry.get(end) or "" for entry in staging for end in ("source", "target")}:
            if (parts := urlsplit(uri)).scheme == "file":
                path = unquote(parts.path, errors="surrogateescape").replace("\0", "")
                used[path[1:] if path.startswith("/~/") else f"/{path.lstrip('/')}"] = job_id
    return used


async def remove(
    store: Store, worker: Worker, homes: Mapping[str, bool]
) -> Mapping[str, bool | None]:
    """`homes` says of each whether its results go too. See `directories.remove_directories`."""
    groups = filter(None, set(map(group_of, homes)))
    left = tuple(home for group in groups for home in store.leftovers.homes_in(group))
    return await worker.call(directories.remove_directories, homes, left)
