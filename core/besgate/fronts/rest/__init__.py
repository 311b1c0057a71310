"""The operations as JSON over HTTP."""

from besgate.fronts.rest import cluster, control, files, jobs, monitoring

OPERATIONS = (
    *jobs.OPERATIONS,
    *control.OPERATIONS,
    *files.OPERATIONS,
    *cluster.OPERATIONS,
    *monitoring.OPERATIONS,
)
