"""The core's endpoints, all together."""

from besgate.fronts.rest import cluster, control, events, files, identity, jobs, leftovers, searches

PREFIX = "/api/v1"

ENDPOINTS = (
    *jobs.ENDPOINTS,
    *searches.ENDPOINTS,
    *control.ENDPOINTS,
    *events.ENDPOINTS,
    *files.ENDPOINTS,
    *leftovers.ENDPOINTS,
    *cluster.ENDPOINTS,
    *identity.ENDPOINTS,
)
