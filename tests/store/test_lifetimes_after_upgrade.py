"""The first format's jobs count in the totals, and keep their results."""

import contextlib
import sqlite3
import subprocess

from besgate.store import SecretKey, Store, migrate
from states import HERE


def test_stored_jobs_are_counted_and_only_a_termination_time_removes_results(tmp_path):
    subprocess.run(
        ["tar", "--no-same-owner", "-xf", HERE / "0001.tar.gz", "-C", tmp_path], check=True
    )
    with contextlib.closing(sqlite3.connect(path := tmp_path / "service/besgate.db")) as old, old:
        (timed,) = old.execute("SELECT min(id) FROM jobs WHERE outcome IS NULL").fetchone()
        old.execute("UPDATE jobs SET expires_at = 4e9 WHERE id = ?", [timed])
        ids = [n for (n,) in old.execute("SELECT id FROM jobs")]
        (runs,) = old.execute("SELECT count(*) FROM jobs WHERE members IS NULL").fetchone()
    migrate(path, SecretKey(path.parent))
    with contextlib.closing(Store(path)) as store:
        jobs = store.jobs.get(ids).values()
        assert [job.id for job in jobs if job.removes_results] == [timed]
        before = store.search.totals([], "owner")
        assert (sum(total.jobs for total in before), before[0].wall_time > 0) == (runs, True)
        store.jobs.delete([job.id for job in jobs if job.outcome and not job.parent])
        assert [(t.jobs, round(t.wall_time, 6)) for t in store.search.totals([], "owner")] == [
            (t.jobs, round(t.wall_time, 6)) for t in before
        ]
