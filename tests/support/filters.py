"""A job's way through admission, with nodes of the test's choosing."""

from besgate import Job, Resources
from besgate.config import Config
from besgate.hookspecs import Submitter
from besgate.model import Node
from besgate.process.login import Login
from besgate.registry import Hooks
from besgate.service.submit.admission import Admission
from besgate.store import Inventory

GIB = 2**30
SUBMITTER = Submitter("alice", "alice")
NODES = [
    Node(name="n1", cpus=8, operating_system="linux", architecture="x86_64"),
    Node(name="n2", cpus=8, operating_system="linux", architecture="x86_64"),
    Node(name="arm1", cpus=4, operating_system="linux", architecture="aarch64"),
]


def options(driver, site=None, native=None, rerunnable=False, nodes_of_site=NODES, **resources):
    table = {"allow_native": ["*"], **(site or {})}
    admission = Admission(
        Config(backends={driver: table}),
        Hooks(),
        lambda _: nodes_of_site and Inventory(tuple(nodes_of_site)),
    )
    job = Job(
        "true",
        resources=Resources(**resources),
        native={driver: native or {}},
        rerunnable=rerunnable,
    )
    admitted, _ = admission.admit(job, SUBMITTER, lambda _: Login.current())
    return dict(admitted.translation.options)


def admitted(hooks, job):
    """What the admission filters alone make of a job."""
    return hooks.admit(job, SUBMITTER, lambda job: job)
