"""What is made of a far side's words, with no service behind them."""

import contextlib
import io
from types import SimpleNamespace

import pytest
from lxml import etree

from besgate.backend import Deferred, Handle, Parcel, Rejected, open_driver
from besgate.config import Config
from besgate.hookspecs import Submitter, Target
from besgate.jsdl import write_job
from besgate.model import Job, Node, NotAccepting, Phase, Queue, UnsupportedFeature
from besgate.process.login import Login
from besgate.service.submit.admission import Admission
from besgate_bes import merging, routing
from besgate_bes.endpoint import HttpEndpoint
from support import shared

SETTINGS = {"url": "http://127.0.0.1/bes", "credentials": [{"secret_file": "/token"}]}


def reply(name):
    return shared(f"standards/captures/reply-{name}.xml").read_bytes()


@pytest.fixture
def replies(monkeypatch):
    """By operation."""
    replies = {"GetFactoryAttributesDocument": reply("factory"), "CreateActivity": reply("create")}

    @contextlib.contextmanager
    def request(self, method, target, headers, body):
        operation = headers["SOAPAction"].strip('"').rpartition("/")[2]
        content = io.BytesIO(replies.get(operation) or reply("soap-fault"))
        yield SimpleNamespace(read=content.read, status=200, reason="OK")

    monkeypatch.setattr(HttpEndpoint, "request", request)
    monkeypatch.setattr(HttpEndpoint, "secret", "token")
    return replies


@pytest.fixture
def parcel(tmp_path):
    handle = Handle(tag="tag", native_id=None, account="far:ann", directory=tmp_path)
    jsdl = etree.tostring(write_job(job := Job("true")), encoding="unicode")
    return Parcel(handle=handle, job=job, jsdl=jsdl, uploads=None)


def test_a_service_that_has_only_the_profile_and_gives_no_documents(replies, parcel):
    driver = open_driver("bes", SETTINGS)
    assert driver.forward([parcel]) == ["42"]
    for status, phases in (
        (reply("status"), [Phase.EXECUTING]),
        (reply("status").replace(b"Running", b"Finished"), [Phase.DONE]),
        (reply("status-unknown-activity"), []),
    ):
        replies["GetActivityStatuses"] = status
        assert [report.phase for report in driver.poll([parcel.handle])] == phases
    replies["TerminateActivities"] = reply("terminate")
    assert driver.cancel([parcel.handle]) == [None]


@pytest.mark.parametrize(
    ("code", "kind"), [(b"soap:Client", Rejected), (b"wsse:FailedAuthentication", Deferred)]
)
def test_a_fault_refuses_the_job_unless_it_is_about_the_credential(replies, parcel, code, kind):
    replies["CreateActivity"] = reply("soap-fault").replace(b"soap:Client", code)
    (error,) = open_driver("bes", SETTINGS).forward([parcel])
    assert (isinstance(error, kind), "unsupported (X)" in str(error)) == (True, True)


def test_a_far_side_that_accepts_nothing_is_worth_another_try():
    document = etree.fromstring(reply("factory").replace(b">true<", b">false<"))
    settings = open_driver("bes", SETTINGS).settings
    target = Target(
        name="far",
        driver="bes",
        settings=settings,
        nodes=tuple,
        queues=tuple,
        advertisement=lambda: document,
    )
    with pytest.raises(NotAccepting):
        routing.besgate_route(Job("true"), target, SimpleNamespace(owner="ann"), is_choice=True)


def test_names_that_clusters_share_stand_for_the_most_that_a_job_can_get():
    backends = [SimpleNamespace(name=name, default=name != "aside") for name in ("a", "b", "aside")]
    service = SimpleNamespace(backends=backends)
    sizes = {"a": (8, 0), "b": (4, 2), "aside": (64, 8)}
    nodes = [Node(name="n1", backend=b, cpus=cpus, gpus=gpus) for b, (cpus, gpus) in sizes.items()]
    assert [(node.cpus, node.gpus) for node in merging.nodes(nodes, service)] == [(8, 2)]
    limits = {"a": 600, "b": 60, "aside": None}
    queues = [Queue(name="normal", backend=b, max_wall_time=limit) for b, limit in limits.items()]
    assert [queue.max_wall_time for queue in merging.queues(queues, service)] == [600]


def test_allow_native_binds_a_job_that_no_jsdl_filter_sees():
    config = Config(backends={"bes": {**SETTINGS, "allow_native": ["mail-*"]}})
    admission = Admission(config, config.open_hooks(), lambda _: None)
    job = Job("true", native={"slurm": {"qos": "high"}})
    with pytest.raises(UnsupportedFeature, match="'qos' is not among the native options"):
        admission.admit(job, Submitter("ann", "ann"), lambda _: Login.current())
