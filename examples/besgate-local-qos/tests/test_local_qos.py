from besgate import Job, Resources
from besgate.testing import JsdlFilterSuite


class TestShort(JsdlFilterSuite):
    driver = "local"
    job, options = Job("true", resources=Resources(qos="short")), {"wall_time": "600"}
    refused = Job("true", resources=Resources(qos="urgent"))


class TestWithAWallTime(JsdlFilterSuite):
    driver = "local"
    job = Job("true", resources=Resources(qos="long", wall_time=3600))
    options = {"wall_time": "3600"}
    refused = Job("true", resources=Resources(qos="short", wall_time=3600))
