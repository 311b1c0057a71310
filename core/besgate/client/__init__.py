"""The Python client. It speaks REST, and loads none of the server's code.

A request goes from `client` through `wire` (values to bytes) and `transport` (errors, and trying
again) to `http1`, on a socket from `connections`. For an ssh:// URL that comes from `tunnel`, which
uses `ssh`, `handshake` and `multiplexer`. `watcher` settles the futures of `executor` from
`events`. `transfers` chooses which files to copy, and they travel by `tar` and `download`.
"""

from besgate.client.client import Client

__all__ = ["Client"]
