"""The operations as JSON over HTTP."""

from besgate.fronts.rest.app import routes

__all__ = ["routes"]
