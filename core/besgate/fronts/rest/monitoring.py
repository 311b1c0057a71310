"""The paths that monitors and load balancers ask."""

import asyncio
import json
from functools import partial

from besgate.hookspecs import Reply, RestCall, RestOperation
from besgate.model import ServiceUnavailable
from besgate.model.metrics import Metrics

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_compact = partial(json.dumps, separators=(",", ":"))


async def _health(call: RestCall) -> Reply:
    if not call.is_alive():
        raise ServiceUnavailable("the engine is not running")
    return Reply(_compact({"status": "ok"}))


async def _readiness(call: RestCall) -> Reply:
    """In an outage the service still accepts jobs and answers, so it must get requests."""
    health = await call.health()
    if failing := [name for name, passes in health.checks.items() if not passes]:
        status = "not_ready"
    elif health.engine and any(b.awaiting_directory for b in health.engine.backends.values()):
        status = "file_system_outage"
    else:
        status = "ready" if all(health.schedulers.values()) else "scheduler_outage"
    return Reply(_compact({"status": status, "failing": failing}), 503 if failing else 200)


async def _metrics(call: RestCall) -> Reply:
    async with call.log_in() as session:  # a token for metrics has no permission
        return Reply(await asyncio.to_thread(_as_text, await session.metrics()))


def _as_text(metrics: Metrics) -> bytes:
    from besgate.fronts.rest import prometheus  # its library would slow every start

    return prometheus.text_of(metrics)


OPERATIONS = (
    RestOperation("/healthz", _health, None),
    RestOperation("/readyz", _readiness, None),
    RestOperation("/metrics", _metrics, None, media_type=_PROMETHEUS_TEXT),
)
