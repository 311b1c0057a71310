"""The Python client. It speaks REST, and loads none of the server's code.

A request goes from `client` through `wire` (values to bytes) and `transport` (HTTP, and trying
again) to `connections` (a socket). For an ssh:// URL that socket comes from `tunnel`, which uses
`ssh`, `handshake` and `multiplexer`. `watcher` settles the futures of `executor` from `events`.
"""

from besgate.client.client import Client

__all__ = ["Client"]
