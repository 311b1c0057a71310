"""The same reservations over SOAP, over REST and on the command line."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
import requests
import zeep
from lxml import etree
from zeep.exceptions import Fault
from zeep.wsse.username import UsernameToken

from besgate.config import load_config
from besgate.model import InvalidRequest, UnsupportedFeature
from support import ROOT, shared
from support.service import run_cli
from support.soap import NAMESPACES, Soap, jsdl, official_schema

pytestmark = [pytest.mark.slurm, pytest.mark.sge]

ARES, ARDL = "urn:besgate:ares:1", "urn:besgate:ardl:1"
YEAR = datetime.now(UTC).year + 1


def example(year=YEAR):
    """The specification's own, which does not declare its prefix."""
    text = shared("specs/smoa-computing.txt").read_text()
    (document,) = re.findall(r"(?s)<ardl:ReservationDefinition>.*ReservationDefinition>", text)
    return document.replace("2010-", f"{year}-")


def session():
    made = requests.Session()
    made.trust_env = False
    return made


@pytest.fixture(scope="module")
def schema(service):
    """As the service hands it out."""

    class Served(etree.Resolver):
        def resolve(self, url, _, context):
            served = service.http("GET", f"/schemas/{url.rpartition('/')[2]}")
            return self.resolve_string(served.content, context)

    (parser := etree.XMLParser()).resolvers.add(Served())
    return etree.XMLSchema(etree.parse("ares.xsd", parser))


@pytest.fixture
def call(service, schema, reservations_of):
    """Gives the reply's content, or its fault's detail, once that has proved valid."""

    def call(operation, content="", user="ann"):
        body = f"<{operation} xmlns='{ARES}' xmlns:ardl='{ARDL}'>{content}</{operation}>"
        envelope = Soap(service, user, service.tokens[user]).envelope(body)
        reply = session().post(f"{service.url}/ares", envelope.encode(), timeout=60)
        (part,) = etree.fromstring(reply.content).find("soap:Body", NAMESPACES)
        if reply.ok:
            schema.assertValid(part)
            return part
        official_schema().assertValid(detail := part.find("detail")[0])
        return detail

    return call


def document(text):
    return f"<ReservationDocument>{text}</ReservationDocument>"


def texts(element, name):
    return [found.text for found in element.iterfind(f".//{{*}}{name}")]


def test_the_specifications_example_over_soap(service, call):
    created = call("CreateReservation", document(example()))
    reference = etree.tostring(created[0], encoding="unicode")
    (made,) = texts(created, "ReservationId")
    assert texts(created, "Address") == [f"{service.url}/ares"]
    assert f"StartTime={YEAR}-03-21T10:00:00 EndTime={YEAR}-03-21T14:00:00" in service.slurm.run(
        "env", "TZ=UTC0", "scontrol", "show", "reservation", made
    )

    kept = call("GetReservationDocument", reference)
    names = ("ReservationName", "StartTime", "ReservedSlotsCount", "UserName")
    expected = [["SampleReservation"], [f"{YEAR}-03-21T10:00:00+00:00"], ["1"], ["jsmith"]]
    assert [texts(kept, name) for name in names] == expected
    assert texts(call("GetActiveReservations"), "ReservationId") == [made]
    assert texts(call("GetActiveReservations", user="ben"), "ReservationId") == []

    jsmith = Soap(service, "jsmith", service.add_user("jsmith"))
    named = f"<ReservationId xmlns='{ARES}'>{made}</ReservationId>"
    job = jsmith.create(jsdl(resources=named)).job_id
    assert jsmith.documents(job).texts("//*[local-name() = 'ReservationId']") == [made]
    (status,) = call("GetReservationStatus", reference)
    assert status.get("state") == "Booked"
    names = ("NativeId", "SlotsCount", "HostName", "Id")
    assert [texts(status, name) for name in names] == [[made], ["1"], ["n1"], [str(job)]]

    assert call("CancelReservation", reference)[0].get("state") == "Cancelled"
    assert service.client.wait(job, 60).state == "Cancelled"
    assert texts(call("GetActiveReservations"), "ReservationId") == []


def test_a_client_built_from_the_wsdl(service, reservations_of, tomorrow):
    port = zeep.Client(
        f"{service.url}/ares?wsdl",
        transport=zeep.Transport(session=session()),
        wsse=UsernameToken("ann", service.tokens["ann"]),
    ).service
    window = {"StartTime": tomorrow, "EndTime": tomorrow + timedelta(hours=1)}
    wanted = {"ReservationDefinition": {"ReservationDescription": {"TimeWindow": window}}}
    made = port.CreateReservation(wanted, "once").ReservationIdentifier
    port.CreateReservation(wanted, "once")
    assert len(port.GetActiveReservations()) == 1
    assert port.GetReservationStatus(made).ReservedResources.SlotsCount == 1
    assert port.GetReservationDocument(made).ReservationDescription.TimeWindow.StartTime == tomorrow
    assert port.CancelReservation(made).state == "Cancelled"
    window["EndTime"] = tomorrow
    with pytest.raises(Fault, match="reversed or empty"):
        port.CreateReservation(wanted)


@pytest.mark.parametrize(
    ("old", "new", "fault", "words"),
    [
        (f"{YEAR}-", "2010-", "InvalidRequestMessage", "in the past"),
        ("T15:", "T10:", "InvalidRequestMessage", "reversed"),
        ("11:00:00+01:00", "11:00:00", "InvalidRequestMessage", "StartTime has no time zone"),
        ("-03-21T15", "-13-21T15", "InvalidRequestMessage", "needs a time"),
        (">1<", ">0<", "InvalidRequestMessage", "ReservedSlotsCount must be from 1"),
        (">1<", ">one<", "InvalidRequestMessage", "whole number"),
        (">1<", ">1000<", "UnsupportedFeature", "not free for all of that time"),
        ("UserName", "GroupName", "UnsupportedFeature", "GroupName"),
        ("EndTime", "StartTime", "InvalidRequestMessage", "given twice"),
    ],
)
def test_refusals(call, ann, old, new, fault, words):
    text = example().replace(old, new)
    detail = call("CreateReservation", document(text))
    assert detail.tag == f"{{{NAMESPACES['bes']}}}{fault}Fault"
    assert words in detail.getparent().getparent().findtext("faultstring")
    kind = UnsupportedFeature if fault == "UnsupportedFeature" else InvalidRequest
    with pytest.raises(kind, match=words):
        ann.create_from_ardl(text)


def test_faults_for_strangers(call):
    refused = call("CreateReservation", document(example()), user="cy")
    assert etree.QName(refused).localname == "NotAuthorizedFault"
    created = call("CreateReservation", document(example()))
    reference = etree.tostring(created[0], encoding="unicode")
    for operation in ("GetReservationDocument", "GetReservationStatus", "CancelReservation"):
        unknown = call(operation, reference, user="cy")
        assert etree.QName(unknown).localname == "UnknownActivityIdentifierFault"


def test_rest(service, ann, schema):
    made = ann.create_from_ardl(example())
    assert (made.name, made.users, made.state) == ("SampleReservation", ("jsmith",), "Booked")
    assert made.start == datetime(YEAR, 3, 21, 10, tzinfo=UTC)
    schema.assertValid(etree.fromstring(kept := ann.get_ardl(made.id)))
    assert ann.get_ardl(ann.create_from_ardl(kept).id) == kept
    paths = service.http("GET", "/api/v1/openapi.json").json()["paths"]
    assert {"get", "delete"} <= paths["/api/v1/reservations/{id}"].keys()
    missing = service.http("GET", "/api/v1/reservations/none")
    assert (missing.status_code, "no reservation 'none'" in missing.text) == (404, True)


def test_the_readmes_examples(ann, schema, tmp_path):
    readme = (ROOT / "plugins/ares/README.md").read_text()
    blocks = dict(re.findall(r"(?s)```(\w+)\n(.*?)```", readme))
    schema.assertValid(etree.fromstring(blocks["xml"]))
    assert ann.create_from_ardl(blocks["xml"].replace("2030", str(YEAR))).slots == 16
    (tmp_path / "c.toml").write_text(blocks["toml"])
    assert load_config(tmp_path / "c.toml").open_hooks()


def test_the_command_line(service, ann, tmp_path):
    def cli(*arguments):
        own = {"BESGATE_TOKEN": service.tokens["ann"], "TZ": "CET-1CEST,M3.5.0,M10.5.0/3"}
        return run_cli("reservation", *arguments, environment=service.client_environment | own)

    name = "[bold]$(a) 'b' é"
    flags = "--start", f"{YEAR}-07-01 12:00", "--duration", "4h", "--slots", 2, "--name", name
    made = ann.get(cli("create", *flags).stdout.strip())
    assert (made.start, made.end.hour) == (datetime(YEAR, 7, 1, 10, tzinfo=UTC), 14)
    assert re.search(rf"{made.id} +{re.escape(name)} +Booked .* 12:00:00\+02", cli("list").stdout)
    assert re.search(r"(?m)^slots +2$", cli("status", made.id).stdout)
    assert json.loads(cli("cancel", made.id, "--json").stdout)["state"] == "Cancelled"

    (file := tmp_path / "example.ardl").write_text(example())
    assert ann.get(cli("create", file).stdout.strip()).name == "SampleReservation"
    twice = cli("create", "--start", "2099-10-25 02:30", "--duration", "1h")
    assert (twice.returncode, "the clocks change" in twice.stderr) == (2, True)
    assert "needs a unit" in cli("create", "--duration", "10").stderr
