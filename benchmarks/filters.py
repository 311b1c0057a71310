"""Filters on a large store beside a small one, through a real service. Prints Markdown.

python benchmarks/filters.py      (`make bench-filters` does this)
"""

import contextlib
import getpass
import http.client
import statistics
import tempfile
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil

from besgate.admin.users import UserRegistry
from besgate.model import Node, Role
from besgate.service.access.callers import Audit
from besgate.store import Description, Inventory, JobRecord, NewJob, Store, migrate
from besgate.testing.service import ServiceProcess

SIZES, SELECTED, NODES, REQUESTS = (10_000, 1_000_000), 100, 10_000, 100
EPOCH = 1_700_000_000
ENVELOPE = """<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/"><s:Body>
<GetFactoryAttributesDocument xmlns="http://schemas.ggf.org/bes/2006/08/bes-factory">
<BasicFilter xmlns="http://schemas.ogf.org/hpcp/2007/01/bp"><ActivityReferences>{:d}
</ActivityReferences><ContainedResources>{:d}</ContainedResources></BasicFilter>
<AdvancedFilter xmlns="http://schemas.ogf.org/hpcp/2007/11/af">{}</AdvancedFilter>
</GetFactoryAttributesDocument></s:Body></s:Envelope>"""


def job(number, size):
    """One user has nearly all. Each rare value is on 100 jobs, spread evenly over the store."""
    place = number % (size // SELECTED)
    owner = "bob" if place == 1 else "alice"
    record = JobRecord(
        id=number,
        owner=owner,
        account=owner,
        backend="local",
        name="rare" if place == 2 else f"job{number % 10}",
        project="rare" if place == 3 else ("even", "other")[number % 2],
        queue="rare" if place == 4 else "odd" if number % 2 or place == 8 else "batch",
        labels={"run": "rare" if place == 5 else "common"},
        state="Failed" if place == 6 else "Finished",
        outcome="signal" if place == 6 else "succeeded",
        phase="done",
        native_id=f"n{number}",
        home=f"/shared/besgate/jobs/{number}-0123abcd",
        directory=f"/shared/besgate/jobs/{number}-0123abcd/work",
        hosts=["node001"],
        usage={"wall_time": 60, "cpu_time": 55, "cpus": 1},
        **dict.fromkeys(("created_at", "started_at", "ended_at"), EPOCH + number),
    )
    return NewJob(owner=owner, records=[record], descriptions=[Description(job={})])


def filters(size):
    """Who asks, and for what. Each selects 100."""
    first, last = size // 2, size // 2 + SELECTED - 1
    start, end = (datetime.fromtimestamp(EPOCH + n, UTC).isoformat() for n in (first, last))
    times = f"<DateTimeRange from='{start}' until='{end}'/>"
    ids = "".join(f"<ActivityId>n{n}</ActivityId>" for n in range(first, last + 1))
    either = "<State>Finished</State><State>Failed</State>"
    return {
        "Owner": ("admin", "<Owner>bob</Owner>"),
        "UserName": ("admin", "<UserName>bob</UserName>"),
        "State": ("alice", "<State>Failed</State>"),
        "ActivityIdRange": ("admin", f"<ActivityIdRange start='{first}' end='{last}'/>"),
        "100 of ActivityId": ("admin", ids),
        "DateTimeRange": ("admin", times),
        "DateTimeRange and two broad States": ("admin", times + either),
        "JobName": ("alice", "<JobName>rare</JobName>"),
        "Project and a broad Queue": ("alice", "<Project>rare</Project><Queue>odd</Queue>"),
        "Label": ("alice", "<Label>run=rare</Label>"),
        "Queue and a broad Label": ("alice", "<Queue>rare</Queue><Label>run</Label>"),
        "Two that each match half": ("alice", "<Project>even</Project><Queue>odd</Queue>"),
        "State, with usage records": ("alice", "<State>Failed</State><UsageRecordFormat/>"),
    }


class Site:
    def __init__(self, root, size):
        tables = {"backends.local": {"inventory_interval": "1d"}, "limits.requests_per_second": 1e6}
        self.service = ServiceProcess(root, tables)
        self.service.state.mkdir(0o700)
        migrate(database := self.service.state / "besgate.db")
        with contextlib.closing(Store(database)) as store:
            users = UserRegistry(store, Audit(self.service.state))
            self.tokens = {"alice": users.add("alice", getpass.getuser(), Role.USER)}
            for first in range(1, size, 10_000):
                store.jobs.add([job(n, size) for n in range(first, first + 10_000)])
            self.tokens["admin"] = self.service.start().token
            nodes = tuple(
                Node(name=f"node{n:05}", cpus=32 << n % 4, memory=1 << 38, architecture="x86_64")
                for n in range(NODES)
            )
            store.backends.set_inventory("local", Inventory(nodes, ()), time.time())

    def ask(self, who, body=None, path="/bes"):
        """The seconds that it took, and the reply."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.service.port)) as link:
            began = time.perf_counter()
            headers = {"Authorization": f"Bearer {self.tokens[who]}"}
            link.request("POST" if body else "GET", path, body, headers)
            reply = link.getresponse().read()
            return time.perf_counter() - began, reply


def p95(seconds):
    return statistics.quantiles(seconds, n=20)[-1] * 1000


def selections(sites):
    print("| Filter | 10,000 stored | 1,000,000 stored | Ratio |\n| --- | --- | --- | --- |")
    for name in filters(SIZES[0]):
        timings = {size: [] for size in SIZES}
        for _ in range(REQUESTS):  # by turns, so that both meet the same noise
            for size, site in sites.items():
                who, terms = filters(size)[name]
                seconds, reply = site.ask(who, ENVELOPE.format(True, False, terms))
                assert reply.count(b"<bes:ActivityReference>") == SELECTED, reply[-500:]
                timings[size].append(seconds)
        small, large = map(p95, timings.values())
        print(f"| {name} | {small:.1f} ms | {large:.1f} ms | {large / small:.1f} |")


def long_replies(site):
    print("\n| Reply | Size | Time | A status read meanwhile |\n| --- | --- | --- | --- |")
    within = "<ActivityIdRange start='1' end='{}'/>".format
    for name, body, count, mark, rounds in (
        ("10,000 nodes, compact", (False, True, "<CompactResources/>"), 4, "ResourceName>n", 100),
        ("10,000 nodes", (False, True, ""), NODES, "ResourceName>n", 20),
        ("50,000 references", (True, False, within(50_000)), 50_000, "<besgate:Id>", 20),
        (
            "10,000 usage records",
            (True, False, within(10_000) + "<UsageRecordFormat/>"),
            10_000,
            "<urf:Status",
            20,
        ),
        ("All 1,000,000: refused", (True, False, ""), 1, "<faultstring>", 20),
    ):
        with reading_status(site) as reads:
            answers = [site.ask("admin", ENVELOPE.format(*body))[0] for _ in range(rounds)]
        _, reply = site.ask("admin", ENVELOPE.format(*body))
        assert reply.count(mark.encode()) == count, reply[-500:]
        print(
            f"| {name} | {len(reply) >> 10:,} KiB | {p95(answers):.0f} ms | {p95(reads):.0f} ms |"
        )
    resident = psutil.Process(site.service.process.pid).memory_info().rss
    print(f"\nThe front's memory after these is {resident >> 20} MiB.")


@contextlib.contextmanager
def reading_status(site):
    reads, done = [], threading.Event()

    def read():
        while not done.wait(0.01):
            reads.append(site.ask("admin", path="/api/v1/jobs/1")[0])

    (reader := threading.Thread(target=read)).start()
    try:
        yield reads
    finally:
        done.set()
        reader.join()


def main():
    with contextlib.ExitStack() as stack:
        sites = {}
        for size in SIZES:
            sites[size] = Site(Path(stack.enter_context(tempfile.TemporaryDirectory())), size)
            stack.callback(sites[size].service.stop)
        selections(sites)
        long_replies(sites[SIZES[-1]])


if __name__ == "__main__":
    main()
