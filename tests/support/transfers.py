"""A worker's way to a file server, within the test's own process."""

import contextlib

from besgate.config import StagingConfig
from besgate.registry import Hooks
from besgate.worker import staging
from besgate.worker.staging.servers import Servers


@contextlib.contextmanager
def server_at(uri, credential=None, *, confined=False, **settings):
    """Gives the server, and the URI's path there."""
    config = StagingConfig(timeout=30, attempts=2, first_pause=0.001, **settings)
    staging.on_staged = lambda *_: None
    with contextlib.closing(Servers(Hooks().staging_protocols, config)) as servers:
        yield servers.reach(uri, credential, () if confined else None)
