"""The SQL beside a plain reading of the specification, and the terms on made-up stores."""

import contextlib
import random
from datetime import UTC, datetime

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from besgate.config import Config
from besgate.hookspecs import Identity
from besgate.model import Equals, HasLabel, Job, Node, NotAuthorized, Role, State, TooLarge
from besgate.service.access.callers import Caller
from besgate.service.jobs import queries as limits
from besgate.service.jobs.queries import Queries
from besgate.store import Description, JobRecord, NewJob, Store, migrate, search
from support.soap import official_schema

# More than PostgreSQL has room for in an index, even compressed.
LONG = "".join(map(chr, random.Random(1).choices(range(0x20000, 0x2A000), k=1000)))
PEOPLE, WORDS, EPOCH, COUNT = (
    ["alice", "bob", "carol"],
    ["a", "A", "%", "é'", LONG, f"{LONG}x"],
    1_700_000_000,
    150,
)
ADMIN, ALICE = (
    Caller(name=name, role=Role(role), identity=Identity(name), accounts={name: ""})
    for name, role in (("admin", "admin"), ("alice", "user"))
)


def new_job(**fields):
    fixed = {"backend": "b", "home": "/h", "directory": "/h", "phase": "done", "state": "Finished"}
    fields = fixed | {"owner": "alice", "account": "alice", "created_at": EPOCH} | fields
    return NewJob(record=JobRecord(id=0, line="", **fields), description=Description(job={}))


@contextlib.contextmanager
def queries_over(place, jobs, nodes=()):
    with contextlib.closing(Store(place)) as store:
        records = store.jobs.add(jobs) if jobs else []
        yield (
            Queries(Config(), store, Config().open_hooks().filter_terms, lambda: nodes),
            records,
            store,
        )


def ask(queries, *terms, caller=ADMIN):
    return queries.prepare(caller, {a: [text for b, text in terms if a == b] for a, _ in terms})


@pytest.fixture(scope="module")
def stored(new_place):
    pick = random.Random(4).choice
    jobs = [
        new_job(
            owner=pick(PEOPLE),
            account=pick(PEOPLE),
            state=pick(list(State)),
            substate=pick([None, "Held", "Queued"]),
            native_id=pick([None, str(pick(range(COUNT)))]),
            created_at=EPOCH + pick(range(COUNT)),
            labels={pick(WORDS): pick(WORDS) for _ in range(pick(range(3)))},
            **{name: pick([None, *WORDS]) for name in ("name", "project", "queue")},
        )
        for _ in range(COUNT)
    ]
    with queries_over(new_place(), jobs) as (queries, records, _):
        yield queries, records


def date(offset):
    return datetime.fromtimestamp(EPOCH + offset, UTC).isoformat()


numbers = st.integers(0, COUNT + 1)
spans = st.tuples(numbers, numbers).map(sorted)
words, people = st.sampled_from(WORDS), st.sampled_from(PEOPLE)
# Each term's values, how one is written, and what the specification says that it selects.
READINGS = {
    "UserName": (people, str, lambda job, v: job.account == v),
    "Owner": (people, str, lambda job, v: job.owner == v),
    "State": (st.sampled_from(State), str, lambda job, v: job.state == v),
    "ActivityId": (numbers, str, lambda job, v: job.id == v),
    "ActivityIdRange": (spans, "{0[0]}..{0[1]}".format, lambda job, v: v[0] <= job.id <= v[1]),
    "DateTimeRange": (
        spans,
        lambda v: "..".join(map(date, v)),
        lambda job, v: v[0] <= job.created_at - EPOCH <= v[1],
    ),
    "JobName": (words, str, lambda job, v: job.name == v),
    "Project": (words, str, lambda job, v: job.project == v),
    "Queue": (words, str, lambda job, v: job.queue == v),
    "Substate": (st.sampled_from(["Held", "Queued"]), str, lambda job, v: job.substate == v),
    "Label": (
        st.lists(words, min_size=1, max_size=2),
        "=".join,
        lambda job, v: v[0] in job.labels and v[1:] in ([], [job.labels[v[0]]]),
    ),
}
filters = st.lists(
    st.one_of(st.tuples(st.just(name), values) for name, (values, _, _) in READINGS.items()),
    max_size=6,
)


def test_the_sql_selects_what_the_specification_says(stored, request):
    examples = 50 if request.node.get_closest_marker("postgresql") else 200  # for CI's time
    settings(max_examples=examples)(given(**CASES)(check_selection))(stored)


CASES = {
    "terms": filters,
    "caller": st.sampled_from([ADMIN, ALICE]),
    "probes": st.sampled_from([(1,), (5, 40), (999,)]),
}


def check_selection(stored, terms, caller, probes):
    queries, records = stored
    texts = [(name, READINGS[name][1](value)) for name, value in terms]
    if caller is ALICE and any(
        n == "UserName" or (n == "Owner" and v != "alice") for n, v in terms
    ):
        with pytest.raises(NotAuthorized):
            ask(queries, *texts, caller=caller)
        return
    visible = [job for job in records if caller is ADMIN or job.owner == "alice"]
    # A number is our id, or else the scheduler's id of the newest job that has it.
    meant = {int(j.native_id): j.id for j in visible if j.native_id} | {j.id: j.id for j in visible}
    terms = [(name, meant.get(v) if name == "ActivityId" else v) for name, v in terms]
    expected = [
        job.id
        for job in visible
        if all(any(READINGS[n][2](job, v) for n, v in terms if n == kind) for kind, _ in terms)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_PROBE_SIZES", probes)  # so that each plan has its turn
        query = ask(queries, *texts, caller=caller)
        assert queries.ids(query) == expected
        assert [job.id for job in queries.page(query, 99, 5)] == [i for i in expected if i < 99][
            ::-1
        ][:5]
        assert sum(total.jobs for total in queries.totals(query, "project")) == len(expected)


def test_too_long_an_answer_is_refused_and_not_cut(stored, monkeypatch):
    queries, _ = stored
    monkeypatch.setattr(limits, "MAX_REFERENCES", 10)
    monkeypatch.setattr(limits, "MAX_REPORTED_JOBS", 10)
    for answer in (queries.ids, lambda query: list(queries.elements(query, "urn:x"))):
        assert (
            len(answer(ask(queries, ("ActivityIdRange", "1..10"), ("UsageRecordFormat", "")))) == 10
        )
        with pytest.raises(TooLarge, match="narrow"):
            answer(ask(queries, ("ActivityIdRange", "1..11"), ("UsageRecordFormat", "")))


def test_counts_follow_additions_and_expiry(new_place):
    jobs = [new_job(labels={"a": "1"}), new_job(), new_job(owner="bob")]
    with queries_over(new_place(), jobs) as (queries, _, store):
        store.jobs.delete([1, 77])
        assert [store.jobs.count(owner) for owner in (None, "alice", "bob", "eve")] == [2, 1, 1, 0]
        assert queries.ids(ask(queries, ("Label", "a"))) == []


def test_all_that_is_known_is_recorded_and_summed(new_place):
    usage = {
        "wall_time": 100,
        "cpu_time": 150.5,
        "cpus": 2,
        "max_memory": 5 << 30,
        "disk": 6,
        "network": 7,
    }
    times = {"started_at": EPOCH + 1, "ended_at": EPOCH + 11}
    jobs = [
        new_job(usage=usage, hosts=["n1.example.org", "gpu_1", "a"], queue="q", **times),
        new_job(**times),
        new_job(owner="bob", state="Pending", substate="Held"),
    ]
    with queries_over(new_place(), jobs) as (queries, _, _):
        records = list(queries.elements(ask(queries, ("UsageRecordFormat", "")), "urn:x"))
        totals = list(map(attrs.astuple, queries.totals(ask(queries), "owner")))
    for record in records:
        official_schema().assertValid(record)
    facts = [{etree.QName(e).localname: e.text for e in record} for record in records]
    amounts = {"WallDuration": "PT100S", "CpuDuration": "PT150.5S", "Processors": "2", "Disk": "6"}
    assert facts[0].items() >= (amounts | {"Memory": str(5 << 30), "Network": "7"}).items()
    assert (facts[1]["WallDuration"], facts[2]["Status"]) == ("PT10S", "held")
    assert totals == [
        ("alice", 2, 110, 200, 150.5, 1, 5 << 30),
        ("bob", 1, None, None, None, 0, None),
    ]


def test_nodes(new_place):
    nodes = [
        Node(name="n1", cpus=8, cpus_used=2, load=2.0, memory=4 << 20, memory_used=1 << 20),
        Node(name="big", cpus=64, cpus_used=0),
        Node(name="n2", cpus=8, memory=4 << 20, online=False),
    ]
    with queries_over(new_place(), [], nodes) as (queries, _, _):
        query = ask(queries, ("CompactResources", ""), ("NodeStatus", ""))
        assert [n.name for n in queries.nodes(query, ["cpus", "memory"])] == ["n1,n2", "big"]
        assert len(queries.nodes(query, ["cpus", "online"])) == 3
        assert queries.nodes(ask(queries, ("CompactResources", "false")), ["cpus"]) == nodes
        (status,) = queries.elements(query, "urn:x")
    assert [[dict(part.attrib) for part in node] for node in status] == [
        [{"used": "1", "free": "3"}, {"used": "2", "free": "6", "load": "25"}],
        [{}, {"used": "0", "free": "64"}],
    ]


@pytest.mark.parametrize(
    ("day", "selected"), [("2023-11-14", [1]), ("2023-11-15Z", [2]), ("2023-11-15+09:00", [1, 2])]
)
def test_a_date_stands_for_its_whole_day_in_its_zone(new_place, day, selected):
    jobs = [new_job(), new_job(created_at=EPOCH + 7200)]  # 22:13 on the 14th, and 00:13
    with queries_over(new_place(), jobs) as (queries, _, _):
        assert queries.ids(ask(queries, ("DateTimeRange", f"{day}..{day}"))) == selected


def test_the_most_labels_that_a_filter_may_have(stored):
    queries, _ = stored
    assert queries.ids(ask(queries, *(("Label", f"{n}=b=c=d=e") for n in range(100)))) == []


def test_a_label_of_any_value_is_looked_for_among_the_jobs_own(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_PROBE_SIZES", (10,))
    jobs = [new_job(queue=f"q{n}", labels={"run": f"{n:04}"}) for n in range(3000)]
    clauses, steps = [[Equals("queue", "q2999")], [HasLabel("run", None)]], []
    migrate(path := tmp_path / "db")
    with queries_over(path, jobs) as (_, records, store):
        store.jobs.count(None)
        (reader,) = store._database._readers.values()
        reader.driver.set_progress_handler(lambda: steps.append(1), 100)
        assert store.search.newest_ids(clauses, 10) == [records[-1].id]
    assert len(steps) < 10


def test_a_record_is_one_line_that_reads_back_whole(new_place):
    with queries_over(new_place(), [new_job(name="a\n\tb é")]) as (queries, _, _):
        (line,) = queries.records(ask(queries), queries.term("UsageRecordFormat"), "")
    assert (line.isprintable(), etree.fromstring(line).findtext("{*}JobName")) == (True, "a\n\tb é")


def test_labels_cannot_swell_a_list():
    with pytest.raises(TooLarge, match="bytes of labels"):
        Job("true", labels={"notes": "x" * 20_000})
