"""A queue alone does not let the service's account act on users' jobs."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from besgate.backend import BackendError
from besgate.engine.steps.cancel import Canceller


@pytest.mark.parametrize("has_operators", [True, False])
def test_the_service_cancels_by_id_only_where_there_are_operators(has_operators):
    call = AsyncMock(return_value={})
    backend = SimpleNamespace(queueing=True, has_operators=has_operators, call=call)
    canceller = SimpleNamespace(_backend=backend)
    asyncio.run(Canceller._cancel_by_id(canceller, None, [], BackendError("no worker")))
    assert call.called is has_operators
