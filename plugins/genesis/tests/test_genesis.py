"""The plugin, through a real service."""

import contextlib
import re
from functools import partial
from pathlib import Path

import pytest
from lxml import etree

from besgate import Job
from besgate.config import Config
from besgate.hookspecs import Identity
from besgate.jsdl import Reading
from besgate.model import InvalidRequest, Role, UnsupportedFeature
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.service.submit.admission import Admission
from besgate.service.submit.routing import BackendChooser
from besgate_genesis import wsrf
from support import sh, shared
from support.fixtures import LOCAL
from support.service import Service, http
from support.soap import Soap, jsdl

PRODUCT, PAPER = (
    "http://vcgr.cs.virginia.edu/jsdl/genii",
    "http://vcgr.cs.virginia.edu/genesisII/jsdl",
)
PROPERTIES = "xmlns:rp='http://docs.oasis-open.org/wsrf/rp-2'"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("genesis")
    settings = {"max_wall_time": "1h", "supports": {"Matching Parameter 1": ["Some Value"]}}
    tables = {"plugins.genesis": settings, "file_systems": {"GRID": root}, "backends.local": LOCAL}
    with contextlib.closing(Service(root, tables)) as service:
        yield service.start()
        assert "Traceback" not in service.log


def wallclock(seconds, namespace=PRODUCT):
    bound = f"<jsdl:UpperBoundedRange>{seconds}</jsdl:UpperBoundedRange>"
    return jsdl(resources=f"<WallclockTime xmlns='{namespace}'>{bound}</WallclockTime>")


@pytest.mark.parametrize(
    ("job", "site", "allowed"),
    [
        *(("supports", site, True) for site in ("supports", "requires", None)),
        ("requires", "supports", True),
        ("requires", "requires", True),
        ("requires", None, False),
        (None, "supports", True),
        (None, "requires", False),
        (None, None, True),
    ],
)
def test_the_papers_table(job, site, allowed):
    def side(verb):  # with another value of the same name, which is another parameter
        return {"supports": {"p": ["other"]}} | ({verb: {"p": ["v"]}} if verb else {})

    with contextlib.nullcontext() if allowed else pytest.raises(UnsupportedFeature, match="p=v"):
        assert routed(Config(plugins={"genesis": side(site)}), side(job)) == "local"


def routed(config, parameters):
    hooks = config.open_hooks()
    admission = Admission(config, hooks, lambda _: None)
    rank = partial(hooks.rank, unfinished=lambda _: {}, problem=lambda _: None)
    router = BackendChooser(config, admission, rank)
    own = Login.current()
    caller = Caller(name="ann", role=Role.USER, identity=Identity(""), accounts={own.user: own})
    job = Job("true", extensions={"genesis": parameters})
    return router.route(Reading(job), caller, contextlib.ExitStack()).shared.admitted.backend


def test_a_job_is_routed_to_the_backend_that_matches():
    own = {"a": {"requires": {"agreement": ["2026"]}}, "c": {"supports": {"code": ["amber"]}}}
    backends = {name: {"driver": "local"} for name in "abc"}
    config = Config(backends=backends, plugins={"genesis": {"backends": own}})
    assert routed(config, {}) == "b"
    assert routed(config, {"supports": {"agreement": ["2026"]}}) == "a"
    assert routed(config, {"requires": {"code": ["amber"]}}) == "c"


@pytest.mark.parametrize("namespace", [PRODUCT, PAPER])
@pytest.mark.parametrize("form", ["name='supports:p' value='v'", "name='p' value='supports:v'"])
def test_every_form_is_read_and_the_products_is_written(service, soap, namespace, form):
    job_id = soap.create(jsdl(resources=f"<property xmlns='{namespace}' {form}/>")).job_id
    (written,) = soap.documents(job_id).root.iter(f"{{{PRODUCT}}}property")
    assert dict(written.attrib) == {"name": "supports:p", "value": "v"}
    assert service.client.description(job_id).extensions == {"genesis": {"supports": {"p": ["v"]}}}


def test_a_parameter_with_no_prefix_is_required(soap):
    reply = soap.create(jsdl(resources=f"<property xmlns='{PRODUCT}' name='gpu' value='yes'/>"))
    assert reply.texts("//bes:Feature") == ["property"]


@pytest.mark.parametrize(
    ("extensions", "error"),
    [
        ({"genesis": {"require": {}}}, InvalidRequest),
        ({"genesis": {"supports": {"p": ["\x00"]}}}, InvalidRequest),
        ({"genesys": {}}, UnsupportedFeature),
    ],
)
def test_the_json_twin_is_checked(service, extensions, error):
    with pytest.raises(error, match="genesis"):
        service.client.submit(sh("true", extensions=extensions))


@pytest.mark.parametrize("namespace", [PRODUCT, PAPER])
def test_wallclock_time(service, soap, namespace):
    document = wallclock("1.0", namespace).replace(
        "/bin/true</posix:Executable>",
        "sleep</posix:Executable><posix:Argument>600</posix:Argument>",
    )
    assert service.client.wait(soap.create(document).job_id, 60).outcome == "time_limit"


def test_the_limit_is_enforced(service, soap):
    exactly = wallclock(3601).replace("UpperBoundedRange", "Exact")
    assert "WallclockTimeLimit of 3600 s" in soap.create(exactly).message
    for document in (jsdl(), wallclock(3600), wallclock(9999)):
        assert service.client.description(soap.create(document).job_id).resources.wall_time == 3600


@pytest.mark.parametrize(
    "place", ["bes:FactoryResourceAttributesDocument", "bes:BasicResourceAttributesDocument"]
)
def test_what_is_advertised(soap, place):
    found = soap.attributes().find(f"//{place}/*[starts-with(namespace-uri(), 'http://vcgr')]")
    assert [element.text or dict(element.attrib) for element in found] == [
        *("GRID", "HOME", "ROOT", "SCRATCH", "TMP", "3600000"),
        {"name": "supports:Matching Parameter 1", "value": "Some Value"},
    ]


def test_what_one_backend_requires_is_advertised_as_supported(start_service):
    settings = {"backends": {"local": {"requires": {"zone": ["a"]}}}}
    soap = Soap(start_service({"plugins.genesis": settings}))
    place = "bes:BasicResourceAttributesDocument"
    found = soap.attributes().find(f"//{place}/*[@name]")
    assert [dict(element.attrib) for element in found] == [{"name": "supports:zone", "value": "a"}]


def ask(soap, operation, content):
    genii = "xmlns:g='http://vcgr.cs.virginia.edu/genii/2008/03/bes'"
    request = f"<rp:{operation} {PROPERTIES} {genii}>{content}</rp:{operation}>"
    return soap.post(soap.envelope(request).encode())


def values(reply):
    return [(etree.QName(e).localname, e.text) for e in reply.find("//soap:Body/*/*")]


def test_resource_properties(service, soap):
    assert values(ask(soap, "GetResourceProperty", " g:WallclockTimeLimit ")) == [
        ("WallclockTimeLimit", "3600000")
    ]
    names = ("bes:IsAcceptingNewActivities", "bes:ContainedResource", "bes:ActivityReference")
    several = "".join(f"<rp:ResourceProperty>{name}</rp:ResourceProperty>" for name in names)
    newcomer = Soap(service, "new", service.add_user("new"))
    assert values(ask(newcomer, "GetMultipleResourceProperties", several)) == [
        ("IsAcceptingNewActivities", "true"),
        ("ContainedResource", None),
    ]
    whole = ask(soap, "GetResourcePropertyDocument", "")
    assert whole.texts("//bes:FactoryResourceAttributesDocument/bes:CommonName") == ["besgate"]


@pytest.mark.parametrize("name", ["bes:Colour", "undeclared:CommonName", ""])
def test_a_property_that_is_not_there(soap, name):
    assert ask(soap, "GetResourceProperty", name).faults == ["InvalidResourcePropertyQNameFault"]


def test_the_papers_example_runs(service, soap):
    paper = shared("specs/genesis-ii-extensions.txt").read_text()
    document = re.search(r"<JobDefinition.*</JobDefinition>", paper, re.DOTALL)[0]
    first = service.client.wait(soap.create(document).job_id, 60)
    assert first.outcome == "exit_nonzero"  # `ls` finds none of its arguments

    mounts = {
        s.name: Path(s.mount_point) for s in service.client.description(first.id).file_systems
    }
    files = [mounts["GRID"] / "Argument 2", mounts["SCRATCH"] / "Argument 3"]
    for file in files:
        file.touch()
    second = service.client.wait(soap.create(document).job_id, 60)
    assert set(service.client.output(second.id).decode().splitlines()) == set(map(str, files))


def test_every_role_may_read_the_properties_and_nobody_else(service):
    assert {operation.permission for operation in wsrf.OPERATIONS} == {"read"}
    soap = Soap(service, "watcher", service.add_user("watcher", "observer"))
    for operation in wsrf.OPERATIONS:
        request = f"<{operation.name} xmlns='{operation.namespace}'/>"
        for header, refused in (("", True), (None, False)):
            reply = http("POST", soap.url, data=soap.envelope(request, header))
            assert ("NotAuthorizedFault" in reply.text) == refused
