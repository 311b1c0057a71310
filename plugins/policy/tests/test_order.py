"""The ceilings hold for what the site's other filters make of a job."""

import pytest

from besgate import Resources
from besgate.model import UnsupportedFeature
from support import sh
from support.service import install_plugin, serving

DOUBLING = """
    import attrs

    @hookimpl
    def besgate_admit(job):
        doubled = Resources(wall_time=2 * job.resources.wall_time)
        return attrs.evolve(job, resources=job.resources.overlaid(doubled))
"""


def test_a_filter_with_a_later_name_cannot_take_a_job_over_a_ceiling(tmp_path):
    tables = {"plugins.policy.ceilings": [{"wall_time": 100}]}
    with serving(tmp_path, tables, install_plugin(tmp_path, DOUBLING)) as service:
        within = service.client.submit(sh("true", resources=Resources(wall_time=50)))
        assert service.client.description(within.id).resources.wall_time == 100
        with pytest.raises(UnsupportedFeature, match="over its ceiling"):
            service.client.submit(sh("true", resources=Resources(wall_time=51)))
