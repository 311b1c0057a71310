"""How the front keeps an engine, a spare and its ear on the database, with stand-ins for each."""

import asyncio
import logging
from unittest import mock

import pytest

from besgate.config import Config
from besgate.engine import link
from besgate.engine.link import EngineProcess
from besgate.model.errors import DatabaseUnavailable
from besgate.model.metrics import EngineMetrics
from besgate.process.channel import encode
from besgate.process.child import Child
from besgate.service.replica import Replica
from simulation.clock import Clock


class Engine:
    """A child that takes so many seconds over each answer in turn, and then hangs."""

    def __init__(self, delays=()):
        self._delays, self.reader = list(delays), asyncio.StreamReader()
        self.process, self.writer = mock.Mock(returncode=None), mock.Mock(write=self._hear)
        self.writer.is_closing.return_value = False
        self.wait = mock.AsyncMock()

    def _hear(self, data):
        if data == b"?" and self._delays:
            answer = encode(EngineMetrics(backends={}, traffic={}, wound_down=False))
            loop = asyncio.get_running_loop()
            loop.call_later(self._delays.pop(0), self.reader.feed_data, answer)

    def kill(self):
        self.process.returncode = -9


@pytest.fixture
def loop():
    with Clock().loop() as loop:
        yield loop
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(asyncio.sleep(1))


@pytest.fixture
def config(tmp_path):
    return Config(state=tmp_path, backends={"local": {}})


def let_pass(loop, seconds):
    loop.run_until_complete(asyncio.sleep(seconds))


def engines(monkeypatch, delays=()):
    async def start(*_, **__):
        started.append(Engine(delays))
        return started[-1]

    started = []
    monkeypatch.setattr(Child, "start", start)
    return started


def replica_of(config, lease, engine, feed):
    replica = Replica(config, lease, engine, feed)
    replica._call = mock.AsyncMock(side_effect=lambda function, *arguments: function(*arguments))
    return replica


def test_an_engine_that_is_slow_is_kept_and_one_that_hangs_is_replaced(loop, config, monkeypatch):
    started = engines(monkeypatch, delays=[0, 100, 0])
    loop.create_task(EngineProcess(config, lambda: None).keep_alive())
    let_pass(loop, 4 * link._ASK_EVERY_SECONDS + 100 + 119)
    assert [each.process.returncode for each in started] == [None]
    let_pass(loop, 2)
    assert [each.process.returncode for each in started] == [-9, None]


def test_a_spare_that_dies_is_replaced_ever_more_slowly(loop, config, monkeypatch):
    started, lease = engines(monkeypatch), mock.Mock(seconds_left=lambda: 5)
    replica = replica_of(config, lease, EngineProcess(config, lambda: None), None)
    loop.create_task(replica.lead_when_free([]))
    let_pass(loop, 60)
    started[0].kill()
    let_pass(loop, 3)
    assert [each.process.returncode for each in started] == [-9, None]
    for _ in range(120):
        started[-1].kill()
        let_pass(loop, 1)
    assert 10 < len(started) < 20


def test_a_replica_that_cannot_listen_says_so_once_and_polls(loop, config, caplog):
    lease, engine, feed = mock.Mock(), mock.Mock(), mock.Mock()
    lease.commits.side_effect = lease.epoch.side_effect = DatabaseUnavailable("no room")
    loop.create_task(replica_of(config, lease, engine, feed).listen())
    let_pass(loop, 5)
    assert not engine.wake.called  # it would find the database down, and exit
    lease.epoch.side_effect = None
    let_pass(loop, 1)
    assert [each.called for each in (engine.wake, feed.wake, feed.note_records)] == [True] * 3
    ((_, level, message),) = caplog.record_tuples
    assert (level, message.endswith("no room")) == (logging.WARNING, True)
