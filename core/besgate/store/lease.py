"""Which replica runs the engine, and how the replicas hear of each other's commits."""

import time
from collections.abc import AsyncIterator

import psycopg
from sqlalchemy import Double, bindparam, cast, exists, extract, func, literal, select

from besgate.model import Phase
from besgate.model.errors import DatabaseUnavailable
from besgate.store.database import Topic
from besgate.store.pending import watch_for
from besgate.store.postgresql import CHANNEL, Postgresql, cause_of
from besgate.store.records import Stray
from besgate.store.tables import jobs, lease, unconfirmed

_KEEP_UNCONFIRMED_SECONDS = 30 * 86400.0

# One clock decides, so the replicas' own may differ.
_NOW = cast(extract("epoch", func.clock_timestamp()), Double)
_LEFT = select(lease.c.expires_at - _NOW)
_EPOCH = select(lease.c.epoch)
_OURS = lease.update().where(lease.c.epoch == bindparam("ours"), lease.c.holder.is_not(None))
_RENEW = _OURS.values(expires_at=_NOW + bindparam("seconds")).returning(lease.c.epoch)
_WHERE = ("tag", "backend", "account", "home")


class Lease:
    """Taking it is a write, so it cannot change hands during a write that has checked the epoch."""

    def __init__(self, database: Postgresql) -> None:
        self._database, self.seconds = database, database.config.lease

    def seconds_left(self) -> float:
        return float(self._database.value(_LEFT))

    def epoch(self) -> int:
        return int(self._database.value(_EPOCH))

    def take(self, holder: str) -> int | None:
        """Returns the new epoch, or None if another has the lease."""
        with self._database.write() as write:
            last = write.execute(
                select(lease).where(lease.c.expires_at <= _NOW).with_for_update()
            ).first()
            if not last:
                return None
            if last.holder:  # it has not let go, and may only be frozen
                now = time.time()
                forgotten = unconfirmed.c.since < now - _KEEP_UNCONFIRMED_SECONDS
                write.execute(unconfirmed.delete().where(forgotten))
                under_way = select(*jobs.c[_WHERE], jobs.c.id, literal(last.epoch), literal(now))
                under_way = under_way.where(
                    jobs.c.outcome.is_(None), jobs.c.phase == Phase.SUBMITTING
                )
                names = (*_WHERE, "job_id", "epoch", "since")
                write.execute(unconfirmed.insert().from_select(names, under_way))
            ours = {"epoch": last.epoch + 1, "holder": holder, "expires_at": _NOW + self.seconds}
            write.execute(lease.update().values(ours))
        return int(last.epoch + 1)

    def unconfirmed_jobs(self) -> set[int]:
        """The jobs that an engine of an earlier epoch would still submit if it woke."""
        return {row.job_id for row in self._database.read(select(unconfirmed.c.job_id))}

    def renew(self, epoch: int) -> bool:
        """False if it is lost. As one statement, it waits for no write and cannot stall midway."""
        return bool(self._database.read(_RENEW, {"ours": epoch, "seconds": self.seconds}))

    def release(self, epoch: int, watch_until: float) -> None:
        """Call this once the epoch's engine is dead. It may have woken first, and submitted
        attempts that a successor gave up long ago, so those become strays again."""
        its = unconfirmed.c.epoch == epoch
        in_use = exists().where(
            jobs.c.id == unconfirmed.c.job_id,
            jobs.c.tag == unconfirmed.c.tag,
            jobs.c.phase.not_in((Phase.STAGING_OUT, Phase.DONE)),  # those keep their last tag
        )
        with self._database.write() as write:
            write.execute(_OURS.values(holder=None, expires_at=0), {"ours": epoch})
            given_up = write.execute(select(*unconfirmed.c[_WHERE]).where(its, ~in_use))
            strays = [Stray(**row._asdict(), watch_until=watch_until) for row in given_up]
            watch_for(write, strays)
            write.execute(unconfirmed.delete().where(its))

    async def commits(self) -> AsyncIterator[Topic]:
        """The topics of others' commits, until the connection is lost. It begins with every topic,
        since commits may have been missed."""
        try:
            async with await psycopg.AsyncConnection.connect(
                autocommit=True, **self._database.parameters
            ) as connection:
                await connection.execute(f"LISTEN {CHANNEL}")
                for topic in Topic:
                    yield topic
                async for notice in connection.notifies():
                    if notice.payload != self._database.writer:
                        is_topic = notice.payload in set(Topic)
                        yield Topic(notice.payload) if is_topic else Topic.WORK
        except psycopg.Error as error:
            raise DatabaseUnavailable(cause_of(error)) from None
