"""Filter terms, through SOAP, REST and the CLI."""

import csv
import io
import json
from datetime import timedelta, timezone
from unittest import mock

import pytest
import zeep
from lxml import etree
from zeep.wsse.username import UsernameToken

from besgate import Client, Resources
from besgate.config import Config
from besgate.hookspecs import JobTerm
from besgate.model import BesgateError, Equals, InvalidRequest, NotAuthorized, UnsupportedFeature
from besgate.service.jobs.queries import Queries
from besgate.testing import JobTermSuite
from support import Gate, sh
from support.fixtures import LOCAL
from support.service import Service, run_cli
from support.soap import FILTER_NAMESPACES, Soap, basic_filter, official_schema


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Alice has the jobs 1 to 3, and Bob 4 and 5. Jobs 3 and 5 are running."""
    root = tmp_path_factory.mktemp("terms")
    service = Service(root, {"backends.local": LOCAL}).start()
    tokens = {"admin": service.token} | {name: service.add_user(name) for name in ("alice", "bob")}
    service.clients = {name: Client(service.url, token) for name, token in tokens.items()}
    service.soaps = {name: Soap(service, name, token) for name, token in tokens.items()}
    gate = Gate(root)
    for owner, job in (
        (
            "alice",
            sh(
                "true",
                name="a, b",
                labels={"run": "7", "x=y": "z"},
                resources=Resources(project="=1+1"),
            ),
        ),
        ("alice", sh("kill -9 $$", labels={"run": "8"})),
        ("alice", gate.job(resources=Resources(cpus=2))),
        ("bob", sh("true", name="a, b", resources=Resources(project="p7"))),
        ("bob", gate.job()),
    ):
        submitted = service.clients[owner].submit(job)
        if submitted.id in (3, 5):
            service.reach(submitted.id, "Executing")
        else:
            service.client.wait(submitted.id, 60)
    yield service
    service.close()


def ids(reply):
    assert reply.faults == [], reply.message
    return list(map(int, reply.texts("//bes:ActivityReference//own:Id")))


@pytest.mark.parametrize("namespace", FILTER_NAMESPACES)
@pytest.mark.parametrize(
    ("terms", "selected"),
    [
        ("", [1, 2, 3, 4, 5]),
        ("<State>Failed</State><State> Running </State>", [2, 3, 5]),
        ("<Owner>alice</Owner><State>Failed</State><State>Running</State>", [2, 3]),
        ("<ActivityIdRange start='2' end='3'/><ActivityIdRange start='5' end='5'/>", [2, 3, 5]),
        ("<ActivityId>1</ActivityId><ActivityId>4</ActivityId><Owner>bob</Owner>", [4]),
        ("<UserName>someone</UserName>", []),
        ("<JobName>a, b</JobName>", [1, 4]),
        ("<Project>p7</Project>", [4]),
        ("<Substate>Executing</Substate>", [3, 5]),
        ("<Label>run</Label>", [1, 2]),
        ("<Label>run=8</Label><Label>x=y=z</Label>", [1, 2]),
    ],
)
def test_like_terms_or_and_unlike_terms_and(site, namespace, terms, selected):
    assert ids(site.soaps["admin"].filtered(terms, namespace)) == selected


def test_the_schedulers_id_and_the_account(site):
    job = site.client.get(2)
    terms = f"<ActivityId>{job.native_id}</ActivityId><UserName>{job.account}</UserName>"
    assert ids(site.soaps["admin"].filtered(terms)) == [2]


def test_both_ends_of_a_time_range_count_and_no_zone_is_utc(site):
    first, last = (site.client.get(number).created_at for number in (2, 4))
    elsewhere = last.astimezone(timezone(timedelta(hours=-7)))
    start, end = first.replace(tzinfo=None).isoformat(), elsewhere.isoformat()
    terms = f"<DateTimeRange from='{start}' until='{end}'/>"
    assert ids(site.soaps["admin"].filtered(terms)) == [2, 3, 4]
    whole_day = f"<DateTimeRange from='2001-01-01T00:00:00' until='{last:%Y-%m-%d}T24:00:00Z'/>"
    assert 4 in ids(site.soaps["admin"].filtered(whole_day))


def test_basic_filter_still_applies_and_the_totals_are_whole(site):
    soap, terms = (
        site.soaps["alice"],
        "<State>Failed</State><UsageRecordFormat/><CompactResources/>",
    )
    on = soap.filtered(terms, before=basic_filter(True, True))
    off = soap.filtered(terms, before=basic_filter(False, False))
    assert (ids(on), len(on.find("//urf:JobUsageRecord | //bes:ContainedResource"))) == ([2], 2)
    assert (ids(off), off.find("//urf:JobUsageRecord | //bes:ContainedResource")) == ([], [])
    assert (
        on.texts("//bes:TotalNumberOfActivities")
        == off.texts("//bes:TotalNumberOfActivities")
        == ["3"]
    )
    assert FILTER_NAMESPACES[0] in on.texts("//bes:BESExtension")


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ("<ActivityIdRange start='3' end='2'/>", "ActivityIdRange"),
        ("<ActivityIdRange start='1' end='99999999999999999999'/>", "ActivityIdRange"),
        ("<ActivityIdRange start='1'/>", "ActivityIdRange"),
        ("<ActivityIdRange start='1' end='2'/>" * 101, "ActivityIdRange"),
        (
            "<DateTimeRange from='2026-02-30T00:00:00' until='2027-01-01T00:00:00'/>",
            "DateTimeRange",
        ),
        (
            "<DateTimeRange from='2026-01-02T00:00:00' until='2026-01-01T00:00:00'/>",
            "DateTimeRange",
        ),
        ("<DateTimeRange from='1h' until='9999-12-31T24:00:00'/>", "DateTimeRange"),
        ("<State>Done</State>", "State"),
        ("<Substate>Asleep</Substate>", "Substate"),
        ("<Owner/>", "Owner"),
        ("<CompactResources>maybe</CompactResources>", "CompactResources"),
        ("<NodeStatus/><NodeStatus/>", "NodeStatus"),
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_value_names_its_term(site, terms, named):
    reply = site.soaps["admin"].filtered(terms)
    assert (reply.faults, reply.texts("//bes:InvalidElement")) == (
        ["InvalidRequestMessageFault"],
        [named],
    )
    assert named in reply.message


def test_thousands_of_ids(site):
    terms = "".join(f"<ActivityId>{n}</ActivityId>" for n in range(-4995, 5))
    assert ids(site.soaps["alice"].filtered(terms)) == [1, 2, 3]
    assert "limit is 5,000" in site.soaps["alice"].filtered(terms + "<State>Failed</State>").message


def test_unknown_and_disabled_terms(site, start_service):
    assert site.soaps["admin"].filtered("<Colour/>").texts("//bes:Feature") == ["Colour"]
    service = start_service(
        {"jobs": {"disabled_terms": ["NodeStatus", "owner"]}, "backends.local": LOCAL}
    )
    assert Soap(service).filtered("<Owner>admin</Owner>").texts("//bes:Feature") == ["Owner"]
    with pytest.raises(UnsupportedFeature, match="disabled"):
        service.client.report("node_status")
    with pytest.raises(UnsupportedFeature, match="disabled"):
        list(service.client.jobs({"owner": "admin"}))


@pytest.mark.parametrize(
    "terms", ["<Owner>alice</Owner><Owner>bob</Owner>", "<UserName>bob</UserName>"]
)
def test_naming_another_person_gives_a_fault_and_no_output(site, terms):
    reply = site.soaps["alice"].filtered(terms)
    assert (reply.faults, reply.find("//bes:ActivityReference")) == (["NotAuthorizedFault"], [])


def test_no_other_term_shows_another_persons_jobs(site):
    alice = site.clients["alice"]
    assert ids(site.soaps["alice"].filtered("<ActivityIdRange start='1' end='9'/>")) == [1, 2, 3]
    assert [total.name for total in alice.usage()] == ["alice"]
    assert len(alice.report("usage_record_format")) == 3
    with pytest.raises(NotAuthorized):
        alice.usage(where={"owner": "bob"})


def test_a_site_can_show_all_jobs_but_not_what_is_in_them(start_service, gate):
    service = start_service({"jobs": {"visible_to_all": True}, "backends.local": LOCAL})
    token, job = service.add_user("eve"), service.client.submit(gate.job())
    eve, soap = Client(service.url, token), Soap(service, "eve", token)
    assert ids(soap.filtered("<Owner>admin</Owner>")) == [eve.get(job.id).id]
    for forbidden in (eve.cancel, eve.output, eve.description):
        with pytest.raises(NotAuthorized):
            forbidden(job.id)
    assert soap.terminate(job.id).faults == soap.documents(job.id).faults == ["NotAuthorizedFault"]
    gate.open()
    assert service.client.wait(job.id, 60).outcome == "succeeded"


@pytest.mark.parametrize("namespace", FILTER_NAMESPACES)
@pytest.mark.parametrize(("who", "activities"), [("admin", ["3", "5"]), ("bob", ["5"])])
def test_node_status(site, namespace, who, activities):
    (node,) = site.client.nodes()
    reply = site.soaps[who].filtered(f"<NodeStatus>absent, {node.name}</NodeStatus>", namespace)
    (status,) = reply.root.iterfind(f".//{{{namespace}}}DynamicNodeStatus/*")
    memory, cpu, *running = status
    assert (status.get("name"), cpu.get("used"), cpu.get("free")) == (node.name, "3", "5")
    assert 0 <= (node.memory >> 20) - int(memory.get("used")) - int(memory.get("free")) <= 1
    assert [(a.tag, a.get("id")) for a in running] == [
        (f"{{{namespace}}}Activity", a) for a in activities
    ]
    assert site.clients[who].report("node_status", "absent") == []


def test_usage_records_are_valid_and_invent_nothing(site):
    reply = site.soaps["alice"].filtered("<UsageRecordFormat/>")
    records = reply.find("//urf:JobUsageRecord")
    for record in (*records, *map(etree.fromstring, site.client.report("usage_record_format"))):
        official_schema().assertValid(record)
    assert reply.texts("//urf:Status") == ["completed", "failed", "started"]
    assert reply.texts("//urf:ProjectName | //urf:JobName") == ["a, b", "=1+1"]
    running = {etree.QName(child).localname for child in records[2]}
    assert "StartTime" in running
    assert not running & {"EndTime", "WallDuration", "CpuDuration", "Memory", "Disk", "Queue"}


def test_the_same_terms_in_rest(site):
    def listed(query):
        reply = site.http("GET", f"/api/v1/jobs?{query}").json()
        return [job["id"] for job in reply["jobs"]], reply["next"]

    assert listed("state=running&state=Failed&limit=2") == ([5, 3], 3)
    assert listed("state=running&state=Failed&limit=2&before=3") == ([2], None)
    assert listed("activity_id_range=4..&date_time_range=1h..") == ([5, 4], None)
    for query, said in (
        ("stat=x", "'state'"),
        ("node_status", "reports/"),
        ("compact_resources", "unknown"),
    ):
        assert said in site.http("GET", f"/api/v1/jobs?{query}").json()["detail"]
    with pytest.raises(InvalidRequest, match="no values"):
        list(site.client.jobs({"state": []}))
    described = site.http("GET", "/api/v1/openapi.json").json()["paths"]["/api/v1/jobs"]["get"]
    assert "date_time_range" in [parameter["name"] for parameter in described["parameters"]]


@pytest.mark.parametrize(
    ("flags", "selected"),
    [
        ("--state running --since 2h", [5, 3]),
        ("--until 2h", []),
        ("--owner bob --substate executing", [5]),
        ("--label run=7 --label run=8 --where ActivityIdRange=..1", [1]),
        ("--project p7", [4]),
    ],
)
def test_the_same_terms_in_the_cli(site, flags, selected):
    assert [
        job["id"] for job in json.loads(site.cli("list", "--json", *flags.split()).stdout)
    ] == selected


def test_the_clis_other_views(site):
    assert "3,5" in site.cli("nodes", "--status").stdout
    assert len(json.loads(site.cli("nodes", "--compact", "--json").stdout)) == 1
    assert site.cli("report", "usage_record_format", "--owner", "bob").stdout.count("\n") == 2
    assert "State is not valid" in site.cli("list", "--state", "done").stderr
    assert "not text in UTF-8" in site.cli("list", "--name", "caf\udce9").stderr


def test_usage_sums(site):
    by_user = json.loads(site.cli("usage", "--json").stdout)
    assert [(total["name"], total["jobs"]) for total in by_user] == [("alice", 3), ("bob", 2)]
    assert "alice" in site.cli("usage").stdout
    rows = list(csv.reader(io.StringIO(site.cli("usage", "--by", "project", "--csv").stdout)))
    assert [row[:2] for row in rows] == [
        ["project", "jobs"],
        ["", "3"],
        ["'=1+1", "1"],
        ["p7", "1"],
    ]


def test_a_generic_client_can_filter_from_the_wsdl(site):
    client = zeep.Client(f"{site.url}/bes?wsdl", wsse=UsernameToken("admin", site.token))
    client.transport.session.trust_env = False
    element = client.get_element(f"{{{FILTER_NAMESPACES[0]}}}AdvancedFilter")
    terms = zeep.xsd.AnyObject(element, element(State=["Running"], Owner=["bob"]))
    assert len(client.service.GetFactoryAttributesDocument([terms]).ActivityReference) == 1


def test_a_term_that_is_not_there_cannot_be_disabled(tmp_path, site):
    (tmp_path / "c.toml").write_text("state = 's'\njobs.disabled_terms = ['Ownr']")
    ran = run_cli(
        "serve", "--port", 0, "--config", tmp_path / "c.toml", environment=site.environment
    )
    assert "did you mean 'Owner'" in ran.stderr


@pytest.mark.slurm
def test_on_slurm(slurm_service, cluster, gate):
    client, soap = slurm_service.client, Soap(slurm_service)
    compact = soap.filtered("<CompactResources/>")
    assert compact.texts("//bes:ResourceName | //bes:TotalNumberOfContainedResources") == [
        "2",
        "n1,n2",
    ]
    job = slurm_service.reach(client.submit(gate.job(resources=Resources(nodes=2))).id, "Executing")
    assert [job.id in node["jobs"] for node in client.report("node_status")] == [True, True]
    gate.open()
    client.wait(job.id, 60)
    record = soap.filtered(
        f"<ActivityId>{job.id}</ActivityId><Queue>batch</Queue><UsageRecordFormat/>"
    )
    assert record.texts("//urf:Host | //urf:Processors | //urf:Queue")[-4:] == [
        "2",
        "batch",
        "n1",
        "n2",
    ]


class TestLabel(JobTermSuite):
    name, value, bad_value = "Label", "a=1", "=1"
    matching, other = sh("true", labels={"a": "1"}), sh("true", labels={"a": "2"})


def test_account_is_pointed_to_its_term(site):
    with pytest.raises(InvalidRequest, match="did you mean 'user_name'"):
        list(site.client.jobs({"account": "root"}))


def test_a_terms_own_mistake_is_not_blamed_on_the_user(caplog):
    class OnHost(JobTerm):
        name = "OnHost"

        def conditions(self, value):
            yield Equals("hosts", value)

    said = "filter term OnHost failed: Equals cannot test 'hosts', but only owner, account, "
    queries = Queries(Config(), mock.Mock(), [term := OnHost()], list)
    with pytest.raises(BesgateError, match=said) as failure:
        queries.prepare(mock.Mock(), {term.name: "node1"})
    assert (failure.value.code, said in caplog.text) == ("internal-error", True)
