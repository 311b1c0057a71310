"""OGSA-BES over SOAP, to HPC Basic Profile 1.0."""

from besgate.fronts.soap.app import routes

__all__ = ["routes"]
