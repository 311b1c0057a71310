"""Parameter sweeps: what they expand to, and the one activity that stands for their members."""

import itertools
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from besgate import Change, Job, Resources, Staging
from besgate.engine.slots import ArraySizes
from besgate.model import (
    InvalidRequest,
    KeyConflict,
    StagingCredential,
    Substitution,
    TooLarge,
    UnsupportedFeature,
    WrongState,
)
from besgate.model.sweeps import Loop
from besgate.process.channel import Failure
from besgate.service.submit import sweeps
from besgate.worker.submit import Receipt
from support import sh, workflow
from support import soap as documents
from support.sweeps import read

SWEEP = "http://schemas.ogf.org/jsdl/2009/03/sweep"
ARGUMENTS = "".join(f"<posix:Argument>{text}</posix:Argument>" for text in ("abcdef", "B"))
VARIABLE = "<posix:Environment name='V'>v</posix:Environment>"


def node(match):
    prefixes = ((p, documents.NAMESPACES[n]) for p, n in (("p", "posix"), ("j", "jsdl")))
    bindings = "".join(f"<NamespaceBinding prefix='{p}' ns='{uri}'/>" for p, uri in prefixes)
    return f"<DocumentNode>{bindings}<Match>{match}</Match></DocumentNode>"


def values(*texts):
    return f"<Values>{''.join(f'<Value>{text}</Value>' for text in texts)}</Values>"


def sweep(*assignments, nested=""):
    own = "".join(f"<Assignment>{assignment}</Assignment>" for assignment in assignments)
    return f"<Sweep xmlns='{SWEEP}'>{own}{nested}</Sweep>"


def document(*sweeps, resources=""):
    end = "</jsdl:JobDefinition>"
    return (
        documents.jsdl(ARGUMENTS + VARIABLE, resources).replace(end, "".join(sweeps) + end).encode()
    )


def expand(request):
    request = read(request)
    unchanged = SimpleNamespace(extensions=(), rewrite=lambda member: (member, None))
    members = [member.job for member in sweeps.members(request, unchanged)]
    assert len(members) == request.sweep.size
    return members


FIRST, SECOND = node("//p:Argument[1]"), node("//p:Argument[2]")


def test_siblings_add_up_and_each_starts_from_the_original():
    members = expand(document(sweep(FIRST + values(1, 2)), sweep(SECOND + values("x"))))
    assert [job.arguments for job in members] == [("1", "B"), ("2", "B"), ("abcdef", "x")]


TEXTS = st.sampled_from(["a", "b c", " padded ", "", "../up", "&lt;é", "<posix:Argument/>"])
PLACES = st.sampled_from(
    [
        *(f"//p:{name}" for name in ("Argument[2]", "Environment", "Executable", "Output")),
        *("//p:WorkingDirectory", "//j:JobName", "//p:Environment/@name", "//j:FileName"),
        "substring(//p:Argument[1], 2, 2)",
    ]
)
TOKEN = (
    "<FileSweep><TemplateFile><FileName>in</FileName></TemplateFile>"
    "<FileToken value='T'/></FileSweep>"
)


@given(st.lists(st.tuples(PLACES.map(node) | st.just(TOKEN), TEXTS), min_size=1, max_size=3))
def test_a_member_is_the_same_job_or_error_wherever_it_stands(assigned):
    """The first is always read as a document, and a later one may be made from a template."""
    program = "<posix:Output>o</posix:Output><posix:WorkingDirectory>w</posix:WorkingDirectory>"
    staging = "<jsdl:DataStaging><jsdl:FileName>in</jsdl:FileName></jsdl:DataStaging>"
    name, end = "<jsdl:JobName>n</jsdl:JobName>", "</jsdl:JobDefinition>"
    plain = documents.jsdl(ARGUMENTS + VARIABLE + program, identification=name, rest=staging)

    def last_member(*before):
        own = sweep(*(place + values(*before, text) for place, text in assigned))
        try:
            return expand(plain.replace(end, own + end).encode())[-1]
        except (InvalidRequest, UnsupportedFeature) as error:
            return str(error)

    assert last_member("x") == last_member()


def test_a_sweep_of_text_is_not_read_for_each_member():
    loop = "<LoopInteger start='1' end='50'/>"
    _, *others = read(document(sweep(SECOND + TOKEN + loop))).sweep.members()
    assert [job.arguments for job in others] == [("abcdef", str(n)) for n in range(2, 51)]
    assert others[-1].substitutions == (Substitution("in", {"T": "50"}),)


def test_too_many_elements_in_all_are_refused_at_the_second_member():
    hosts = (
        f"<jsdl:CandidateHosts>{'<jsdl:HostName>h</jsdl:HostName>' * 1000}</jsdl:CandidateHosts>"
    )
    own = sweep(node("//j:HostName") + "<LoopInteger start='1' end='5000'/>")
    next(members := read(document(own, resources=hosts)).sweep.members())
    with pytest.raises(TooLarge, match="5,000,000 elements in all"):
        next(members)


def test_substrings_count_in_the_original_text():
    parts = (node(f"substring(//p:Argument[1], {place})") for place in ("1, 2", "5"))
    (member,) = expand(document(sweep(next(parts) + values("long"), next(parts) + values("&lt;"))))
    assert member.arguments[0] == "longcd<"


def test_an_attribute_and_elements_can_be_swept():
    count = "<jsdl:TotalCPUCount><jsdl:Exact>1</jsdl:Exact></jsdl:TotalCPUCount>"
    cpus = node("//j:TotalCPUCount") + values("<jsdl:Exact>4</jsdl:Exact>")
    name = node("/j:JobDefinition//p:Environment[@name='V']/@name") + values("W")
    inner = node("//j:Exact") + values(2)
    members = expand(document(sweep(cpus, name), sweep(inner), resources=count))
    assert [(j.resources.cpus, j.environment) for j in members] == [
        (4, {"W": "v"}),
        (2, {"V": "v"}),
    ]


def test_a_token_with_no_value_gets_its_default():
    def token(attributes):
        file = "<TemplateFile><FileName>f</FileName></TemplateFile>"
        return f"<FileSweep>{file}<FileToken {attributes}/></FileSweep>"

    first, second = token("value='A' assignDefault='d'"), token("value='B'")
    members = expand(document(sweep(first + values(1)), sweep(second + values(2))))
    assert [job.substitutions[0].tokens for job in members] == [{"A": "1"}, {"A": "d", "B": "2"}]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (sweep(FIRST + values(1, 2), SECOND + values(1)), "has 1 values, and the first has 2"),
        (sweep(FIRST + values(1), nested=sweep(FIRST + values(2))), "overlaps"),
        (sweep(node("//j:Application") + FIRST + values(1)), "overlaps"),
        (sweep(node("//p:Absent") + values(1)), "matches nothing"),
        (sweep(node("//q:Argument") + values(1)), "cannot be evaluated"),
        (sweep(node("//*[count(//*[count(//*)])]") + values(1)), "must be a path"),
        (sweep(node("substring(//p:Argument[2], 2, 1)") + values(1)), "names no part"),
        (sweep(FIRST + "<LoopInteger start='1' end='2' step='0'/>"), "step is 0"),
        (sweep(FIRST + "<LoopInteger start='2' end='1'/>"), "no values"),
        (sweep(FIRST + "<LoopInteger start='1.5' end='3'/>"), "not a whole number"),
        (sweep(FIRST + "<LoopDouble start='0' end='INF' step='1'/>"), "not a number"),
        (sweep(FIRST + "<LoopDouble start='0' end='1e999999' step='1'/>"), "not a number"),
        (sweep(FIRST + "<LoopInteger start='1' end='3' stp='2'/>"), "no attribute 'stp'"),
        (sweep(node("//*//*") + values(1)), "once at most"),
        (sweep(FIRST), "one function"),
        (sweep(), "needs an Assignment"),
    ],
    ids=lambda value: None if "<" not in value else "",
)
def test_a_wrong_sweep_is_refused_with_its_line(wrong, words):
    with pytest.raises(InvalidRequest, match=f"on line .*{words}"):
        read(document(wrong))


DECIMALS = st.decimals(-5, 5, places=1)


@given(DECIMALS, DECIMALS, DECIMALS.filter(bool), st.frozensets(DECIMALS))
def test_a_loop_is_what_counting_gives(start, end, step, exceptions):
    counted = itertools.takewhile(lambda v: (end - v) * step >= 0, itertools.count(start, step))
    if not (expected := [value for value in counted if value not in exceptions]):
        with pytest.raises(ValueError, match="no values"):
            Loop(start, end, step, exceptions)
        return
    loop = Loop(start, end, step, exceptions)
    assert (list(map(Decimal, loop)), loop.size) == (expected, len(expected))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("8..10", "8 9 10"),
        ("008..10", "008 009 010"),
        ("0..0.3:0.1", "0.0 0.1 0.2 0.3"),
        ("1..-1:-1", "1 0 -1"),
        ([1, 0.5, "a"], "1 0.5 a"),
    ],
)
def test_the_short_forms_values(given, expected):
    members = expand(Job("x", ["{i}"], sweep={"i": given}))
    assert [job.arguments[0] for job in members] == expected.split()


def test_where_the_short_forms_values_go():
    out = Staging("{a}.out", target="https://h/{a}")
    job = Job(
        "x",
        ["{a}{b}", "${a}", "{c}"],
        setup=["{a}"],
        staging=[out],
        sweep={"a": ["1 {b}"], "b": "1..2"},
    )
    first, second = expand(job)
    assert (first.arguments, second.arguments[0]) == (("1 {b}1", "${a}", "{c}"), "1 {b}2")
    assert (first.setup, first.environment) == (("{a}",), {"a": "1 {b}", "b": "1"})
    assert first.staging == (Staging("1 {b}.out", target="https://h/1%20%7Bb%7D"),)


@pytest.mark.parametrize(
    "wrong", [{"i": "1-3"}, {"i": "3..1"}, {"i": []}, {"i": [None]}, {"1": [1]}]
)
def test_a_wrong_short_form(wrong):
    with pytest.raises(InvalidRequest, match=r"sweep: '.' is wrong"):
        Job("x", sweep=wrong)


@pytest.mark.parametrize(
    "request_",
    [
        sh("true", sweep={"i": "1..101", "j": "1..1000"}),
        sh("true", sweep=dict.fromkeys("abcd", "1..999999999999999999")),
        sh("true", "x" * 100_000, sweep={"i": "1..10000"}),
        document(sweep(FIRST + "<LoopDouble start='0' end='1' step='1e-50'/>")),
    ],
    ids=["members", "vast", "bytes", "jsdl"],
)
def test_too_large_a_sweep_is_refused_before_it_is_expanded(service, request_):
    with pytest.raises(TooLarge, match=r"the limit is 100,000|come to over"):
        service.client.submit(request_)


def test_refused_sweeps_count_against_a_requests_limit(service):
    late = sh("true", working_directory="{f}", sweep={"f": ["a", "../x"], "i": "1..30000"})
    first, second = (result.error.detail for result in service.client.submit_all([late, late]))
    assert ("must stay inside" in first, "over 100,000 jobs" in second) == (True, True)


def test_a_filter_judges_each_member_by_itself(service):
    project = "<jsdl:JobProject>p</jsdl:JobProject>"
    rest = "<more:Hold>true</more:Hold><more:TerminationTime>P1D</more:TerminationTime>"
    end, own = "</jsdl:JobDefinition>", sweep(node("//j:JobProject") + values("pa", "pb"))
    whole = documents.jsdl(identification=project, rest=rest).replace(end, own + end)
    whole = service.client.submit(whole.encode())
    first, second = whole.member_ids
    assert [result.id for result in service.client.control("release", {"project": "pb"})] == [
        second
    ]
    assert (whole.project, service.client.get(first).substate) == (None, "Held")
    assert service.client.get(whole.id).waits_for == ()
    service.client.cancel(whole.id)


def test_one_bad_member_refuses_the_whole_sweep(service):
    count = "<jsdl:TotalCPUCount><jsdl:Exact>1</jsdl:Exact></jsdl:TotalCPUCount>"
    before = next(service.client.jobs(), None)
    with pytest.raises(UnsupportedFeature, match=r"member 2 of the sweep: .*TotalCPUCount"):
        service.client.submit(document(sweep(node("//j:Exact") + values(1, 99)), resources=count))
    assert getattr(next(service.client.jobs(), None), "id", 0) == getattr(before, "id", 0)


def test_a_sweep_is_one_activity(service):
    client = service.client_for(service.add_user("sweeper"))
    job = sh(
        "case $i in 2) exit 3;; 3) kill -9 $$;; esac", name="s{i}", hold=True, sweep={"i": "1..4"}
    )
    whole = client.submit(job, key="k")
    assert (whole.substate, whole.members["Pending"], client.submit(job, key="k")) == (
        "Held",
        4,
        whole,
    )
    assert [listed.id for listed in client.jobs()] == [whole.id]
    assert [m.name for m in client.jobs({"parent": str(whole.id)})] == ["s4", "s3", "s2", "s1"]
    assert client.description(whole.id) == job

    client.wait(client.cancel(whole.member_ids[-1]).id, 60)
    client.modify(whole.id, Change(resources=Resources(wall_time=99)))
    assert client.description(whole.member_ids[0]).resources.wall_time == 99
    ended = client.wait(client.release(whole.id).id, 60)
    assert (ended.state, ended.outcome, ended.exit_code) == ("Failed", "signal", None)
    assert ended.members == {"Pending": 0, "Running": 0, "Finished": 2, "Failed": 1, "Cancelled": 1}
    assert ended.reason.startswith("3 of 4 members did not succeed")
    assert [state for state, _ in service.history(whole.id)][-2:] == ["Running", "Failed"]
    assert [total.jobs for total in client.usage()] == [4]

    with pytest.raises(WrongState, match="as long as its sweep"):
        client.purge(whole.member_ids[0])
    client.purge(whole.id)
    assert list(client.jobs({"parent": str(whole.id)})) == []
    assert not Path(whole.directory).parent.exists()


def test_a_key_tells_two_sweeps_apart(service):
    first, second = (document(sweep(FIRST + values(1, last))) for last in (2, 3))
    service.client.submit(first, key="which sweep")
    with pytest.raises(KeyConflict):
        service.client.submit(second, key="which sweep")


def test_no_secret_of_a_sweep_is_shown(service):
    secret = Staging("f", source="https://h/{i}?hush", credential=StagingCredential(token="hush"))
    whole = service.client.submit(sh("true", staging=[secret], hold=True, sweep={"i": "1..2"}))
    for job_id in (whole.id, *whole.member_ids):
        assert "hush" not in service.http("GET", f"/api/v1/jobs/{job_id}/jsdl").text
    service.client.cancel(whole.id)

    uri = "<jsdl:Source><jsdl:URI>https://u:hush@h/f</jsdl:URI></jsdl:Source>"
    staging = f"<jsdl:DataStaging><jsdl:FileName>f</jsdl:FileName>{uri}</jsdl:DataStaging>"
    end, own = "</jsdl:JobDefinition>", sweep(node("//j:URI") + values("https://h/1"))
    replaced = documents.jsdl(rest=f"{staging}<more:Hold>true</more:Hold>").replace(end, own + end)
    whole = service.client.cancel(service.client.submit(replaced.encode()).id)
    assert "hush" not in service.http("GET", f"/api/v1/jobs/{whole.id}/jsdl").text


@pytest.mark.parametrize(
    "fields",
    [
        {"resources": Resources(project="p{i}")},
        {"staging": [Staging("f", source="https://u:{i}@h/")]},
    ],
)
def test_a_placeholder_that_cannot_be_filled_is_refused(fields):
    with pytest.raises(UnsupportedFeature, match=r"\{i\} cannot be swept"):
        expand(Job("x", sweep={"i": "1..2"}, **fields))


def test_members_substitute_in_their_own_copies_of_the_uploads(service, tmp_path):
    (tmp_path / "input").write_text("N NN")
    tokens = Substitution("input", {"N": "{i}N", "NN": "two"})
    job = sh("cat input", await_uploads=True, substitutions=[tokens], sweep={"i": "1..2"})
    whole = service.client.submit(job)
    service.client.put(whole.id, tmp_path / "input")
    service.client.wait(service.client.start(whole.id).id, 60)
    assert [service.client.output(member) for member in whole.member_ids] == [b"1N two", b"2N two"]
    assert Path(whole.directory, "input").read_text() == "N NN"
    with pytest.raises(UnsupportedFeature, match="not in a directory of the job's own"):
        service.client.submit(sh("true", substitutions=[tokens], working_directory=str(tmp_path)))
    assert "has no file input" in service.run(sh("true", substitutions=[tokens])).reason


def test_by_the_cli(service, tmp_path):
    (script := tmp_path / "step").write_text('#!/bin/sh\necho "$1$m" | tee out\n')
    flags = "--sweep", "i=1..2", "--sweep", "m=a,b", "--clean-environment", "--out", "out"
    ran = service.cli("run", *flags, "--", f"./{script.name}", "{i}", cwd=tmp_path)
    assert (ran.returncode, ran.stdout.split()) == (0, ["1a", "1b", "2a", "2b"]), ran.stderr
    assert [(tmp_path / n / "out").read_text() for n in ("i=1,m=a", "i=2,m=b")] == ["1a\n", "2b\n"]
    assert "not a range" in service.cli("submit", "--sweep", "i=1..3,7", "--", "true").stderr


def test_an_arrays_size_recovers_from_a_passing_limit_only():
    def size_after(kind):
        sizes = ArraySizes(8)
        assert sizes.note("key", [Receipt(failure=Failure(kind, "no"))] * 8)
        assert sizes.limit("key") == 4
        sizes.note("key", [Receipt("1")] * 4)
        return sizes.limit("key")

    assert [size_after(kind) for kind in ("Deferred", "unknown", "Rejected")] == [8, 8, 4]


def test_the_example_workflow(any_service, tmp_path):
    workflow.check(any_service, tmp_path)
