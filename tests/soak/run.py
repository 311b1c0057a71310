"""One run: set up a site, play the rounds, let it all come to rest, and collect the evidence."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from soak import databases, disks, repairs
from soak.evidence import Evidence
from soak.faults import GRACE, Faults
from soak.host import Host
from soak.plan import ACCOUNTS
from soak.receiver import Receiver
from soak.users import Api, User
from support import slurm
from support.site import directory

ENDS_ONLY = ACCOUNTS[-1]

_HERE = Path(__file__).parent
_STALL_SECONDS = 120
_SLURM = {"min_poll_interval": 0.3, "max_poll_interval": 1, "grace": GRACE, "timeout": 8}
_TABLES = {
    "limits.requests_per_second": 100_000,
    "staging": {"first_pause": 0.2, "hosts": ["127.0.0.1"]},
}


@contextlib.contextmanager
def cluster(accounting=False):
    # It forgets ended jobs soon, so that some results must come from the jobs' own records alone.
    settings = "MinJobAge=5", "BatchStartTimeout=6", "JobAcctGatherType=jobacct_gather/none"
    with slurm.cluster(*settings, slots=32, accounting=accounting) as running:
        # A job that Slurm requeues waits for as long as its credential lasts: by default 120 s.
        with running.stopped():
            file = running.directory / "slurm.conf"
            file.write_text(re.sub("(?m)^AuthInfo=.*", r"\g<0>,cred_expire=20", file.read_text()))
        running.run("scontrol", "reconfigure")
        yield running


def soak(rounds, cluster, output, database="sqlite", environment=None, say=lambda _: None):
    """Leaves the evidence in `output`."""
    evidence, place, began = Evidence(output), _place(), time.monotonic()
    evidence.note("plan", _plan(rounds) | {"accounting": (cluster.directory / "db").exists()})
    with contextlib.ExitStack() as stack:
        receiver = stack.enter_context(Receiver(evidence).serving())
        notify = {"allow": [receiver.url], "first_pause": 0.2, "max_pause": 1}
        backend = _SLURM | {"environment": cluster.environment}
        database, disk = databases.KINDS[database](stack), disks.JobsDisk(stack)
        tables = {**_TABLES, **database.tables, "plugins.notify": notify, "backends.slurm": backend}
        tables["jobs.directory"] = disk.path / "{account}"
        (site := Host(stack, tables, environment)).state = database.state
        site.config.chmod(0o600)
        stack.callback(lambda: (output / "service.log").write_text(site.log))
        stack.enter_context(contextlib.closing(site)).start()
        admin = Api(site.port, site.token, evidence)
        users = {name: _enrol(site, name, evidence, place, receiver) for name in ACCOUNTS}
        faults = Faults(site, cluster, receiver, database, disk, evidence, place / "runs")
        stack.enter_context(repairs.every(0.2, site.restart_if_ended))
        stack.enter_context(repairs.every(2, lambda: repairs.tend(cluster)))
        stack.enter_context(repairs.every(2, lambda: _release_again(admin, evidence)))
        stack.enter_context(repairs.every(0.5, lambda: _note_outage(site, evidence)))

        for number, each in enumerate(rounds, start=1):
            faults.prepare(each)
            with ThreadPoolExecutor(64) as pool:
                work = [pool.submit(faults.inflict, fault) for fault in each.faults]
                work += [pool.submit(users[r.account].send, r) for r in each.requests]
            for done in work:
                done.result()
            # The next faults are to fall on jobs at every stage, and not on a long queue.
            backlog = 3 * sum(len(request.tasks) for request in each.requests)
            left = _dwindle(lambda: _unfinished(admin), backlog)
            names = " and ".join(fault.name for fault in each.faults)
            say(f"{time.monotonic() - began:4.0f} s  round {number}: {names}; {left} unfinished")
            if left > backlog:
                break

        _dwindle(lambda: _unfinished(admin))
        _dwindle(lambda: len(_queue(cluster)))
        events = _events(admin)
        jobs = _collect_jobs(admin, evidence)
        _dwindle(lambda: _undelivered(events, jobs, receiver))
        evidence.note("events", *events)
        evidence.note("traces", *(_traces(job) for job in jobs if not job["members"]))
        evidence.note("results", *_results(disk))
        evidence.note("queue", *_queue(cluster))
        shutil.copy(place / "runs", output)
        shutil.copytree(place / "delivered", output / "delivered")
        shutil.copy(cluster.directory / "jobcomp.txt", output)
        shutil.copy(cluster.directory / "log/slurmctld.out", output)


def check(output):
    """In a Python that can import nothing but its own library."""
    command = [sys.executable, "-I", "-S", _HERE / "checker.py", output]
    return subprocess.run(command, capture_output=True, text=True)


def _plan(rounds):
    marks = [task.mark for each in rounds for request in each.requests for task in request.tasks]
    faults = Counter(fault.name for each in rounds for fault in each.faults)
    del faults["nothing"]
    return {"marks": marks, "faults": faults}


def _traces(job):
    """What the job's script and Slurm's node have written in its directory."""
    home = Path(job["directory"]).parent
    claims = [str(claim.readlink()).partition(":")[2] for claim in home.glob("claim.*")]
    traces = {"job": job["id"], "claims": claims}
    for record in (*home.glob("spare.*"), *home.glob("exit.*")):
        if fields := re.match(r"\d+ (\d+( TERM)?)", record.read_text()):
            traces |= {"record": fields[1].split(), "at": record.stat().st_mtime}
    name = f"slurm-{job['native_id']}.out"
    outputs = home.parent.glob(f"*/{name}") if "_" in name else home.glob(name)
    return traces | {"slurm_said": "".join(output.read_text() for output in outputs)}


def _results(disk):
    for result in disk.path.glob("**/work/result"):
        yield {"directory": str(result.parent), "text": result.read_text()}


def _note_outage(site, evidence):
    """Whenever the service could not have stored what Slurm says."""
    began = time.time()
    with contextlib.suppress(OSError):
        if not {"engine", "database"} & {*site.http("GET", "/readyz").json().get("failing", ())}:
            return
    evidence.note("outages", {"from": began, "to": time.time()})


def _release_again(admin, evidence):
    """As users must after a restore, which holds jobs and forgets releases. Later jobs are left
    alone, so that a release that is lost in any other way still shows."""
    restores = [fault["to"] for fault in evidence.read("faults") if fault["name"] == "restore"]
    if not restores:
        return
    # A held job's request is noted only once its user has released it.
    due = [request for request in evidence.read("requests") if request["sent"] < restores[-1]]
    ids, marks = ({request[name] for request in due} for name in ("id", "mark"))
    jobs = list(_pages(admin, "&state=Pending&state=Running"))
    for sweep in [job for job in jobs if job["members"]]:
        jobs += _pages(admin, f"&parent={sweep['id']}&state=Pending&state=Running")
    held = [job for job in jobs if "release" in job["waits_for"] and not job["members"]]
    tasks = {job["id"]: job["labels"].get("task", "").partition(" ")[0] for job in held}
    if wanted := [job_id for job_id, mark in tasks.items() if job_id in ids or mark in marks]:
        evidence.note("releases", *({"job": job_id, "at": time.time()} for job_id in wanted))
        admin("POST", "/bulk/release", {"ids": wanted})


def _place():
    place = directory()
    shutil.copy(_HERE / "job.sh", place)
    (place / "runs").touch()
    (place / "runs").chmod(0o666)
    (place / "delivered").mkdir()
    (place / "delivered").chmod(0o1777)
    return place


def _enrol(site, account, evidence, place, receiver):
    api = Api(site.port, site.add_user(account, account=account), evidence)
    wish = {"url": f"{receiver.url}/{account}", "members": True, "ends_only": account == ENDS_ONLY}
    api("POST", "/subscriptions", wish)
    evidence.note("subscriptions", {"account": account, "ends_only": wish["ends_only"]})
    return User(api, evidence, place, receiver.url)


def _dwindle(measure, goal=0):
    """Wait for as long as it keeps falling. What is left then is for the checker to find."""
    least, since = float("inf"), 0.0
    while (left := measure()) > goal:
        if left < least:
            least, since = left, time.monotonic()
        if time.monotonic() > since + _STALL_SECONDS:
            break
        time.sleep(0.5)
    return left


def _pages(admin, query=""):
    before = ""
    while before is not None:
        page = admin("GET", f"/jobs?limit=1000{query}{before}")
        yield from page["jobs"]
        before = page["next"] and f"&before={page['next']}"


def _unfinished(admin):
    counts = (job["members"] for job in _pages(admin, "&state=Pending&state=Running"))
    return sum(count["Pending"] + count["Running"] if count else 1 for count in counts)


def _queue(cluster):
    return cluster.run("squeue", "--noheader", "--array", "--format=%i %T %j").splitlines()


def _events(admin):
    events = []
    while True:
        after = events[-1]["number"] if events else 0
        stream = admin("GET", f"/events?members=true&wait=0.5&after={after}").splitlines()
        if not (more := [json.loads(line[5:]) for line in stream if line.startswith("data:")]):
            return events
        events += more


def _collect_jobs(admin, evidence):
    jobs = list(_pages(admin))
    for sweep in [job for job in jobs if job["members"]]:
        jobs += _pages(admin, f"&parent={sweep['id']}")

    def with_output(job):
        path = f"/jobs/{job['id']}/output/stdout"
        return job if job["members"] else job | {"stdout": admin("GET", path)}

    with ThreadPoolExecutor(4) as pool:
        evidence.note("jobs", *pool.map(with_output, jobs))
    return jobs


def _undelivered(events, jobs, receiver):
    owners = {job["id"]: job["owner"] for job in jobs}
    return sum(
        event["number"] > receiver.highest.get(owners.get(event["job"]), 0)
        for event in events
        if event["outcome"]
    )
