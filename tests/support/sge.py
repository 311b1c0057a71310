"""A real Grid Engine, which the `sge` and `drmaa` plugins are tested on."""

import re
from datetime import datetime, timedelta

import attrs

from besgate.testing import CommandScheduler
from support import eventually
from support.clusters import Cluster


def cluster(first_id=1):
    options = {"CLUSTER_FIRST_ID": str(first_id)}
    return Cluster.up("sge", ["sge_qmaster", "sge_execd", "qsub"], options)


class GridEngine(CommandScheduler):
    """Does nothing that an ordinary user of a site's cluster may not."""

    driver = "sge"
    settings = {"allow_native": ["a"]}
    modifies_running_jobs = False  # qalter accepts a new h_rt, which the node never hears of
    patience = 180  # after an outage, a node takes up to two minutes to report its jobs

    def cancel(self, native_id):
        self.run("qdel", native_id)

    def purge(self, native_id):
        eventually(lambda: "job_number" not in self.run("qstat", "-j", native_id, check=False))

    def waiting(self, job):
        tomorrow = datetime.now().astimezone() + timedelta(days=1)
        return attrs.evolve(job, native={"sge": {"a": f"{tomorrow:%Y%m%d%H%M}"}})

    def wall_time(self, native_id):
        return int(re.search(r"\bh_rt=(\d+)", self.run("qstat", "-j", native_id))[1])
