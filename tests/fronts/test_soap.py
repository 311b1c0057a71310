"""BES over SOAP. `Soap` validates every reply against the official schemas."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.sax.saxutils import escape

import pytest
import zeep
from lxml import etree
from zeep.wsse.username import UsernameToken

from besgate import Job
from besgate.jsdl import read_job
from support import ROOT, eventually, sh
from support.service import http
from support.soap import NAMESPACES, XMLNS, Soap, jsdl, reference, shell_jsdl, validate


def basic_filter(references, resources, prefix="bp:"):
    return (
        f"<bp:BasicFilter><{prefix}ActivityReferences>{references}</{prefix}ActivityReferences>"
        f"<{prefix}ContainedResources>{resources}</{prefix}ContainedResources></bp:BasicFilter>"
    )


def test_an_activity_has_its_own_address_and_one_parameter(service, soap):
    reply = soap.create(jsdl())
    assert reply.texts("//wsa:Address") == [f"{service.url}/bes/activities/{reply.job_id}"]
    at_that_address = Soap(service, path=f"/bes/activities/{reply.job_id}")
    assert at_that_address.statuses(reply.job_id).faults == []


def test_statuses_come_in_order_with_faults_for_single_activities(service, soap, gate):
    running = service.reach(service.client.submit(gate.job()).id, "Executing")
    finished, failed = service.run(sh("exit 3")), service.run(sh("kill -SEGV $$"))
    ids = [failed.id, 10**9, running.id, "nonsense", finished.id, "9" * 30, running.id]
    reply = soap.statuses(*ids)
    assert reply.status == 200
    assert reply.texts("//bes:Response/bes:ActivityIdentifier//own:Id") == list(map(str, ids))
    assert reply.states == ["Failed", "Running", "Finished", "Running"]
    assert reply.faults == ["UnknownActivityIdentifierFault"] * 3
    assert "SIGSEGV" in reply.texts("//bes:Response[1]/bes:Fault/faultstring")[0]
    first_child = reply.find("//bes:Response[3]/bes:ActivityStatus/*[1]")[0]
    assert first_child.tag == "{urn:besgate:states:smoa}Executing"
    assert soap.statuses().find("//bes:Response") == []


@pytest.mark.parametrize(("path", "word"), [("/bes", "Terminated"), ("/bes/compat", "Cancelled")])
def test_terminate(service, gate, path, word):
    soap, running, finished = (
        Soap(service, path=path),
        service.client.submit(gate.job()),
        service.run(sh("true")),
    )
    reply = soap.terminate(running.id, finished.id, 10**9, running.id)
    assert reply.texts(f"//bes:Response/bes:{word}") == ["true", "false", "false", "true"]
    assert reply.faults == [
        "CantApplyOperationToCurrentStateFault",
        "UnknownActivityIdentifierFault",
    ]
    assert reply.texts("//detail//bes:ActivityStatus/@state") == ["Finished"]
    assert soap.statuses(running.id, finished.id).states == ["Cancelled", "Finished"]


def test_a_terminate_that_takes_long_will_be_applied_eventually(start_service, gate):
    service = start_service({"backends.local": {"kill_wait": 200}})
    job = service.client.submit(gate.job(first="trap '' TERM"))
    gate.wait_for_start()
    reply = Soap(service).terminate(job.id)
    assert reply.texts("//bes:Terminated") == ["false"]
    assert reply.faults == ["OperationWillBeAppliedEventuallyFault"]
    gate.open()
    assert service.client.wait(job.id, 60).state == "Cancelled"


def test_documents_are_jsdl_however_the_job_arrived(service, soap):
    job = sh("true", name=" a <name> ", labels={"k": "v"}, environment={"A": "x\ty"})
    reply = soap.documents(service.client.submit(job).id, 10**9)
    (definition,) = reply.find("//bes:Response/bes:JobDefinition")
    definition.tag = f"{{{NAMESPACES['jsdl']}}}JobDefinition"
    assert read_job(definition).job == job
    assert reply.faults == ["UnknownActivityIdentifierFault"]


@pytest.mark.parametrize(
    ("content", "references", "resources"),
    [
        ("", True, True),
        (basic_filter("true", "false"), True, False),
        (basic_filter(" 0 ", "1", prefix=""), False, True),
    ],
)
def test_factory_attributes(service, soap, content, references, resources):
    job = service.client.submit(sh("true"))
    reply = soap.attributes(content)
    total = len(list(service.client.jobs()))
    assert reply.texts("//bes:TotalNumberOfActivities") == [str(total)]
    assert reply.texts("//bes:TotalNumberOfContainedResources") == ["1"]
    listed = reply.texts("//bes:ActivityReference//own:Id")
    assert (len(listed), str(job.id) in listed) == (total * references, references)
    assert reply.texts("//bes:ResourceName") == [os.uname().nodename] * resources
    assert f"{NAMESPACES['bp']}/BasicFilter" in reply.texts("//bes:BESExtension")


def test_stop_and_start_accepting_outlasts_a_restart(start_service):
    service = start_service()
    soap, management = Soap(service), Soap(service, path="/bes/management")
    key = "<own:IdempotentActivityID>before</own:IdempotentActivityID>"
    earlier = soap.create(jsdl(), key).job_id
    assert management.call("mgmt:StopAcceptingNewActivities").status == 200
    service.kill()
    service.start()
    assert soap.create(jsdl()).faults == ["NotAcceptingNewActivitiesFault"]
    assert service.http("POST", "/api/v1/jobs", json={"executable": "true"}).status_code == 503
    assert soap.attributes().texts("//bes:IsAcceptingNewActivities") == ["false"]
    assert soap.create(jsdl(), key).job_id == earlier
    assert management.call("mgmt:StartAcceptingNewActivities").status == 200
    assert soap.create(jsdl()).job_id > earlier


def test_creation_is_idempotent(service, soap):
    key = "<x:IdempotentActivityID xmlns:x='urn:any'> urn:uuid:1 </x:IdempotentActivityID>"
    with ThreadPoolExecutor(8) as pool:
        (job_id,) = set(pool.map(lambda _: soap.create(jsdl(), key).job_id, range(16)))
    assert soap.create(jsdl() + key).job_id == job_id
    conflict = soap.create(jsdl(executable="/bin/false"), key)
    assert (conflict.faults, "another job" in conflict.message) == (
        ["InvalidRequestMessageFault"],
        True,
    )
    other = Soap(service, "keyholder", service.add_user("keyholder"))
    assert other.create(jsdl(), key).job_id != job_id


def test_all_that_cannot_be_honoured_is_named_at_once(soap):
    resources = "<more:QOS>high</more:QOS><jsdl:IndividualCPUSpeed/><x:Odd xmlns:x='urn:x'/>"
    reply = soap.create(jsdl("<posix:ThreadCountLimit>1</posix:ThreadCountLimit>", resources))
    assert (reply.status, reply.faults) == (500, ["UnsupportedFeatureFault"])
    features = ["ThreadCountLimit", "IndividualCPUSpeed", "Odd", "QOS"]
    assert reply.texts("//bes:Feature") == features
    assert all(feature in reply.message for feature in features)
    assert soap.create(jsdl(), "<x:Subscribe xmlns:x='urn:x'/>").texts("//bes:Feature") == [
        "Subscribe"
    ]
    assert soap.attributes("<x:OddFilter xmlns:x='urn:x'/>").texts("//bes:Feature") == ["OddFilter"]


BOMB = '<!DOCTYPE x [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;&a;">]>'
STATUSES = "<bes:GetActivityStatuses/>"
BAD_REQUESTS = {
    "is empty": lambda soap: "",
    "not well-formed": lambda soap: "just words",
    "line 1": lambda soap: soap.envelope(STATUSES)[:-30],
    "DTD": lambda soap: (
        BOMB + soap.envelope("<bes:GetActivityStatuses>&b;</bes:GetActivityStatuses>")
    ),
    "DOCTYPE": lambda soap: '<!DOCTYPE x SYSTEM "absent.dtd">' + soap.envelope(STATUSES),
    "expected a SOAP": lambda soap: jsdl(),
    "urn:wrong": lambda soap: soap.envelope("<GetActivityStatuses xmlns='urn:wrong'/>"),
    "did you mean 'GetActivityStatuses'": lambda soap: soap.envelope("<bes:GetActivityStatus/>"),
    "must hold one element": lambda soap: soap.envelope(""),
    "needs one ActivityDocument": lambda soap: soap.envelope("<bes:CreateActivity/>"),
    "urn:not-jsdl": lambda soap: soap.envelope(
        "<bes:CreateActivity><bes:ActivityDocument><JobDefinition xmlns='urn:not-jsdl'/>"
        "</bes:ActivityDocument></bes:CreateActivity>"
    ),
    "depth": lambda soap: soap.envelope("<a>" * 300 + "</a>" * 300),
    "tags": lambda soap: soap.envelope("<a/>" * 500_001),
    "8,388,608 bytes": lambda soap: soap.envelope(" " * 9_000_000),
    "the limit is 10,000": lambda soap: soap.envelope(
        f"<bes:GetActivityStatuses>{reference(1) * 10_001}</bes:GetActivityStatuses>"
    ),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_gets_a_fault_that_names_the_cause(soap, cause):
    reply = soap.post(BAD_REQUESTS[cause](soap).encode())
    assert (reply.status, reply.faults) == (500, ["InvalidRequestMessageFault"])
    assert reply.texts("//faultcode") == ["soap:Client"]
    assert cause in reply.message
    assert soap.statuses().status == 200


def test_a_bad_value_is_named_with_its_line(soap):
    reply = soap.create(jsdl(resources="<jsdl:ExclusiveExecution>maybe</jsdl:ExclusiveExecution>"))
    assert reply.texts("//bes:InvalidElement") == ["ExclusiveExecution"]
    assert "on line 6" in reply.message


def test_soap_1_2(service, soap):
    job = service.run(sh("true"))
    reply = soap.call("bes:GetActivityStatuses", reference(job.id) + reference(0), soap="env")
    assert (len(reply.find("/env:Envelope")), reply.states) == (1, ["Finished"])
    fault = soap.call("bes:CreateActivity", soap="env")
    assert (fault.status, fault.texts("//env:Value")) == (400, ["env:Sender"])
    assert fault.faults == ["InvalidRequestMessageFault"]
    assert soap.post(b"<Envelope xmlns='urn:soap3'/>").texts("//faultcode") == [
        "soap:VersionMismatch"
    ]


def test_headers(soap):
    addressed = "<wsa:Action>any</wsa:Action><wsa:MessageID>urn:uuid:7</wsa:MessageID>"
    reply = soap.call("bes:GetActivityStatuses", header=soap.security + addressed)
    action = f"{NAMESPACES['bes']}/BESFactoryPortType/GetActivityStatusesResponse"
    assert reply.texts("//soap:Header/*") == [action, "urn:uuid:7"]
    for flag, codes in (("0", []), ("1", ["soap:MustUnderstand"])):
        odd = f"<x:Odd xmlns:x='urn:x' soap:mustUnderstand='{flag}'/>"
        assert (
            soap.call("bes:GetActivityStatuses", header=soap.security + odd).texts("//faultcode")
            == codes
        )


@pytest.mark.parametrize(
    ("prolog", "encoding", "charset"),
    [
        ("\ufeff\r\n", "utf-8", "utf-8"),
        ("<?xml version='1.0' encoding='UTF-16'?>", "utf-16", "utf-8"),
        ("<?xml version='1.0' encoding='ISO-8859-1'?>", "latin-1", "utf-8"),
        ("", "latin-1", '"iso-8859-1"'),
    ],
)
def test_encodings(service, soap, prolog, encoding, charset):
    document = jsdl(identification="<jsdl:JobName>café</jsdl:JobName>")
    body = f"<bes:CreateActivity><bes:ActivityDocument>{document}</bes:ActivityDocument></bes:CreateActivity>"  # noqa: E501
    content = (prolog + soap.envelope(body)).encode(encoding)
    reply = soap.post(content, {"Content-Type": f"text/xml; charset={charset}"})
    assert service.client.get(reply.job_id).name == "café"


class Validating(zeep.Plugin):
    def ingress(self, envelope, http_headers, operation):
        validate(envelope)
        return envelope, http_headers


def zeep_client(service, path):
    token = UsernameToken("admin", service.token)
    transport = zeep.Transport()
    transport.session.trust_env = False
    return zeep.Client(f"{service.url}{path}?wsdl", token, transport, plugins=[Validating()])


@pytest.mark.parametrize(("path", "word"), [("/bes", "Terminated"), ("/bes/compat", "Cancelled")])
def test_zeep_runs_a_job_from_the_served_wsdl_alone(service, path, word):
    client = zeep_client(service, path)
    factory, application = (
        client.service,
        client.get_element(f"{{{NAMESPACES['hpcpa']}}}HPCProfileApplication"),
    )

    def create(*command):
        program = application(Executable=command[0], Argument=list(command[1:]))
        description = {
            "Application": {"_value_1": [zeep.xsd.AnyObject(application, program)]},
            "Resources": {"TotalCPUCount": {"Exact": [{"_value_1": 1}]}},
        }
        return factory.CreateActivity(
            {"JobDefinition": {"JobDescription": description}}
        ).ActivityIdentifier

    echo, sleep = create("/bin/echo", "from zeep"), create("/bin/sleep", "600")
    eventually(lambda: factory.GetActivityStatuses([echo])[0].ActivityStatus.state == "Finished")
    assert service.client.output(int(echo.Address.rpartition("/")[2])) == b"from zeep\n"
    assert [r[word] for r in factory.TerminateActivities([sleep, echo])] == [True, False]
    (document,) = factory.GetActivityDocuments([echo])
    assert document.JobDefinition.JobDescription.Application._value_1[0].Executable == "/bin/echo"
    assert factory.GetFactoryAttributesDocument().ContainedResource[0].CPUCount == 8


def test_zeep_decodes_a_status_with_or_without_a_substate(service):
    sweep = service.client.submit(sh("true", sweep={"N": "1..2"}))
    held, ended = service.client.submit(sh("true", hold=True)), service.run(sh("exit 3"))
    jobs = ended, service.reach(held.id, "Held"), service.client.wait(sweep.id, 60)
    references = [{"Address": f"{service.url}/bes/activities/{job.id}"} for job in jobs]
    replies = zeep_client(service, "/bes").service.GetActivityStatuses(references)
    statuses = [reply.ActivityStatus for reply in replies]
    assert [(s.ExitCode, s.Outcome, s.Reason) for s in statuses] == [
        (job.exit_code, job.outcome, job.reason) for job in jobs
    ]
    assert (statuses[0].ExitCode, statuses[0]._value_1) == (3, None)
    assert statuses[1]._value_1.tag == "{urn:besgate:states:smoa}Held"
    assert statuses[2].Members.Finished == 2


def test_zeep_can_send_back_a_reference_from_the_control_port(service):
    job, client = service.client.submit(sh("true", hold=True)), zeep_client(service, "/bes/control")
    named = {"Address": f"{service.url}/bes/activities/{job.id}"}
    (held,) = client.service.ControlActivities([named], action="hold")
    (released,) = client.service.ControlActivities([held.ActivityIdentifier], action="release")
    assert (released.Fault, service.client.wait(job.id, 60).exit_code) == (None, 0)


def test_the_wsdl_says_how_to_act_for_a_user_and_to_fetch_output(service):
    factory, control = (
        etree.fromstring(service.http("GET", f"{path}?wsdl").content).findtext("{*}documentation")
        for path in ("/bes", "/bes/control")
    )
    assert ("Besgate-On-Behalf-Of" in factory, "Besgate-On-Behalf-Of" in control) == (True, True)
    assert "/bes/staging?wsdl" in factory
    job = service.run(sh("echo said; echo kept > NAME"))
    paths = re.findall(r"GET (\S+)", factory.replace("/ID/", f"/{job.id}/"))
    assert [service.http("GET", path).text for path in paths] == ["said\n", "kept\n"]


def test_zeep_manages_the_service(start_service):
    service = start_service()
    management = zeep_client(service, "/bes/management").service
    management.StopAcceptingNewActivities()
    assert not service.client.info().accepting
    management.StartAcceptingNewActivities()
    assert service.client.info().accepting


def test_replies_are_also_valid_by_the_schemas_that_we_serve(service, soap):
    own = etree.XMLSchema(etree.parse(ROOT / "schemas/bes-factory.xsd"))
    created = soap.create(shell_jsdl("kill $$", resources="<more:Tasks>1</more:Tasks>"))
    held = service.client.submit(sh("true", hold=True))
    ids = service.client.wait(created.job_id, 60).id, held.id, 10**9
    replies = (
        created,
        soap.statuses(*ids),
        soap.documents(*ids),
        soap.terminate(*ids),
        soap.attributes(),
    )
    for reply in replies:
        own.assertValid(reply.find("soap:Body/*")[0])


def test_what_a_user_sends_comes_back_as_text(soap):
    odd = "</a><b c=\"d\">&amp; ]]> 'é'\r\n\tend"
    sent = escape(odd, {"\r": "&#13;"})
    header = f"{soap.security}<wsa:Action/><wsa:MessageID>urn:a&amp;b</wsa:MessageID>"
    reply = soap.call("bes:GetActivityStatuses", reference(sent), header=header)
    assert reply.texts("//own:Id | //wsa:RelatesTo") == ["urn:a&b", odd]
    assert "</a><b" in reply.message
    for version in "soap", "env":
        assert (
            "urn:a&b"
            in soap.call(
                "bes:GetActivityStatuses", "<a xmlns='urn:a&amp;b'/>", soap=version
            ).message
        )


def test_a_reason_comes_back_as_text(service, soap):
    job = service.run(Job("/no/<such>&program"))
    assert "<such>&" in job.reason
    assert soap.statuses(job.id).texts("//own:Reason") == [job.reason]


def test_a_document_may_have_its_own_meaning_for_our_prefix(soap):
    sweep = f"""<bes:Sweep xmlns:bes="http://schemas.ogf.org/jsdl/2009/03/sweep"><bes:Assignment>
        <bes:DocumentNode><bes:NamespaceBinding prefix="p" ns="{NAMESPACES["posix"]}"/>
        <bes:Match>//p:Executable</bes:Match></bes:DocumentNode>
        <bes:Values><bes:Value>true</bes:Value></bes:Values></bes:Assignment></bes:Sweep>"""
    document = jsdl().replace("</jsdl:JobDefinition>", f"{sweep}</jsdl:JobDefinition>")
    job_id = soap.create(document.replace(NAMESPACES["bes"], "urn:other")).job_id
    request = soap.envelope(
        f"<bes:GetActivityDocuments>{reference(job_id)}</bes:GetActivityDocuments>"
    )
    reply = etree.fromstring(http("POST", soap.url, data=request).content)
    assert len(reply.findall(".//bes:JobDefinition/{*}Sweep", NAMESPACES)) == 1


def test_a_long_reply_is_whole_and_has_its_length(soap):
    ids = range(10**9, 10**9 + 1000)
    assert soap.statuses(*ids).texts("//own:Id") == list(map(str, ids))
    body = f"<bes:GetActivityStatuses>{''.join(map(reference, ids))}</bes:GetActivityStatuses>"
    response = http("POST", soap.url, data=soap.envelope(body))
    assert int(response.headers["content-length"]) == len(response.content)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("<a/>" * 1000, "more than 1,000 elements"),
        ("<a " + " ".join(f"a{n}=''" for n in range(1001)) + "/>", "more than 1,000 attributes"),
    ],
    ids=["headers", "attributes"],
)
def test_an_envelope_over_a_limit_is_refused(soap, header, cause):
    assert cause in soap.call("bes:GetActivityStatuses", header=soap.security + header).message


MANY = "".join(map(reference, range(1000, 3000)))
LONG_JOB = jsdl("<posix:Argument>an argument</posix:Argument>" * 2000)
LARGE = {
    "GetActivityStatuses": MANY,
    "GetActivityDocuments": MANY,
    "TerminateActivities": MANY,
    "CreateActivity": f"<bes:ActivityDocument>{LONG_JOB}</bes:ActivityDocument>",
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_request_is_read_and_answered_off_the_event_loop(front, name):
    body = f"<soap:Body><bes:{name}>{LARGE[name]}</bes:{name}></soap:Body>"
    request, token = f"<soap:Envelope {XMLNS}>{body}</soap:Envelope>", front.add_user("ann")
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        assert front.request("POST", "/bes", token, request.encode())[0] == 200
    finally:
        sys.setprofile(None)
    ours = [each for each in called if re.search("/besgate/(jsdl|fronts/soap)/", each.co_filename)]
    assert 0 < len(ours) < 2000  # which is how many items it has


def test_the_validator_can_fail():
    wrong = "<bes:GetActivityStatusesResponse><bes:Response/></bes:GetActivityStatusesResponse>"
    with pytest.raises(etree.DocumentInvalid):
        validate(
            etree.fromstring(f"<env:Envelope {XMLNS}><env:Body>{wrong}</env:Body></env:Envelope>")
        )


@pytest.mark.parametrize("address", ["http://other.invalid/service/{}", ":::[::]", ""])
def test_another_services_reference_names_none_of_our_activities(service, soap, address):
    address = f"<wsa:Address>{address.format(service.client.submit(sh('true')).id)}</wsa:Address>"
    reply = soap.call(
        "bes:TerminateActivities", f"<bes:ActivityIdentifier>{address}</bes:ActivityIdentifier>"
    )
    assert reply.faults == ["UnknownActivityIdentifierFault"]
