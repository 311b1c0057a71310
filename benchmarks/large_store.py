"""A service whose store has many finished jobs, and filters that select a few of them."""

import contextlib
import getpass
import http.client
import time
from datetime import UTC, datetime

from besgate.admin.users import UserRegistry
from besgate.model import Role
from besgate.service.access.callers import Audit
from besgate.store import Description, JobRecord, NewJob, Store, migrate
from besgate.testing.service import ServiceProcess

SIZES, SELECTED = (10_000, 1_000_000), 100
EPOCH = 1_700_000_000
ENVELOPE = """<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/"><s:Body>
<GetFactoryAttributesDocument xmlns="http://schemas.ggf.org/bes/2006/08/bes-factory">
<BasicFilter xmlns="http://schemas.ogf.org/hpcp/2007/01/bp"><ActivityReferences>1
</ActivityReferences><ContainedResources>0</ContainedResources></BasicFilter>
<AdvancedFilter xmlns="http://schemas.ogf.org/hpcp/2007/11/af">{}</AdvancedFilter>
</GetFactoryAttributesDocument></s:Body></s:Envelope>"""


def job(number, size):
    """One user has nearly all. Each rare value is on 100 jobs, spread evenly over the store."""
    place = number % (size // SELECTED)
    owner = "bob" if place == 1 else "alice"
    record = JobRecord(
        id=0,
        owner=owner,
        account=owner,
        line=owner,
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
    return NewJob(record=record, description=Description(job={}))


def filters_for(size):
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
        tables = {"backends.local": {}, "limits.requests_per_second": 1e6}
        self.service = ServiceProcess(root, tables)
        self.service.state.mkdir(0o700)
        migrate(database := self.service.state / "besgate.db")
        with contextlib.closing(Store(database)) as store:
            users = UserRegistry(store, Audit(self.service.state))
            self.tokens = {"alice": users.add("alice", getpass.getuser(), Role.USER)}
            for first in range(1, size, 10_000):
                store.jobs.add([job(n, size) for n in range(first, first + 10_000)])
        self.tokens["admin"] = self.service.start().token

    def ask(self, who, body):
        """The seconds that it took, and the reply."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.service.port)) as link:
            began = time.perf_counter()
            headers = {"Authorization": f"Bearer {self.tokens[who]}"}
            link.request("POST", "/bes", body, headers)
            reply = link.getresponse().read()
            return time.perf_counter() - began, reply
