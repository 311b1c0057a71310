"""Judges a soak by the files that it has left:  python -I -S checker.py DIRECTORY

It imports nothing of besgate's, and holds what the service says against what others wrote down.

    from the jobs        runs: a line as each program starts and ends; delivered/: staged results
                         traces.jsonl: their exit records, and Slurm's output for each
    from Slurm           jobcomp.txt and slurmctld.out: its logs; queue.jsonl: what it still holds
    from the users       requests.jsonl, refusals.jsonl, subscriptions.jsonl, notifications.jsonl
    from the harness     plan.jsonl, faults.jsonl
    from the service     jobs.jsonl, events.jsonl, service.log
"""

import json
import math
import re
import sys
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise
from pathlib import Path

# GFD.108's basic state model. A step within a state changes the sub-state.
NEXT = {
    "Pending": {"Pending", "Running", "Cancelled"},
    "Running": {"Running", "Finished", "Failed", "Cancelled"},
}
STATES = {"succeeded": "Finished", "exit_nonzero": "Finished", "cancelled": "Cancelled"}
AFTERMATH = 60
"""For so many seconds after a crash, Slurm hands out ids again that its nodes still know."""
MAY_MISS = {"fill_disk", "kill_workers"}
"""These need the service to be busy, so one that is planned only once or twice may find it idle."""
RESULT = ("state", "outcome", "exit_code")


class Run:
    def __init__(self, directory):
        self.directory = directory
        self.requests, self.events = self.read("requests"), self.read("events")
        self.jobs = {job["id"]: job for job in self.read("jobs")}
        self.lines = defaultdict(list)
        """By word and mark: the place of each such line in `runs`, and who wrote it."""
        for place, line in enumerate((directory / "runs").read_text().splitlines()):
            word, mark, account = line.split()
            self.lines[word, mark].append((place, account))
        self.traces = {traces["job"]: traces for traces in self.read("traces")}
        self._logged = defaultdict(list)
        for line in (directory / "jobcomp.txt").read_text().splitlines():
            said = dict(word.partition("=")[::2] for word in line.split())
            member = "ArrayTaskId" in said and f"{said['ArrayJobId']}_{said['ArrayTaskId']}"
            home = Path(said["WorkDir"].removesuffix("/work"))
            key = (member, home.parent) if member else (said["JobId"], home)
            self._logged[key].append(said)
            if not member:  # it may stand for all of an array's members that were still waiting
                self._logged[f"{said['JobId']}_*", home.parent].append(said)
        controller = (directory / "slurmctld.out").read_text()
        self.submitted = set(re.findall(r"submit_batch_job: JobId=(\d+)", controller))
        self.starts = Counter(re.findall(r"(?:Allocate|Started) JobId=([\d_]+)", controller))
        # Slurm's nodes cancel as root, and the service only ever as the job's user.
        kills = re.findall(r"REQUEST_KILL_JOB JobId=(\S+) uid (\d+)", controller)
        self.killed_by_slurm = {native_id for native_id, uid in kills if uid == "0"}
        self.killed_by_us = {native_id for native_id, uid in kills if uid != "0"}
        self.by_mark = defaultdict(list)
        for job in self.jobs.values():
            if not job["members"]:
                self.by_mark[job["labels"]["task"].split()[0]].append(job)
        # Even a clean stop loses the launches that were on their way to the nodes.
        restarts = ("crash_scheduler", "stop_scheduler")
        self.restarts = [fault for fault in self.read("faults") if fault["name"] in restarts]

    def read(self, name):
        path = self.directory / f"{name}.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def count(self, word, mark):
        return len(self.lines.get((word, mark), ()))

    def accepted(self):
        """Each request with its job."""
        return ((r, job) for r in self.requests for job in self.by_mark.get(r["mark"], ()))

    def slurm_logged(self, job):
        return {said["JobState"] for said in self._ends(job)}

    def _ends(self, job):
        """How the job has ended. Ids are reused, so its directory must match too."""
        home, native_id = Path(job["directory"]).parent, job["native_id"] or ""
        if "_" not in native_id:
            return self._logged[native_id, home]
        whole = f"{native_id.partition('_')[0]}_*"
        return self._logged[native_id, home.parent] + self._logged[whole, home.parent]

    def ended_before_the_verdict(self, job):
        """With a clean record, and no signal from its node."""
        traces = self.traces[job["id"]]
        if "record" not in traces or re.search(r"\*\*\* JOB \d+ ON ", traces["slurm_said"]):
            return False
        status, *signals = traces["record"]
        verdicts = [
            _seconds(said["EndTime"])
            for said in self._ends(job)
            if said["JobState"] in ("CANCELLED", "NODE_FAIL")
        ]
        return not signals and int(status) <= 128 and traces["at"] < min(verdicts, default=0)

    def was_dropped(self, job):
        """Slurm took it, and there was no result to report."""
        recorded_at = self.traces[job["id"]].get("at", math.inf)
        was_submitted = (job["native_id"] or "").partition("_")[0] in self.submitted
        return was_submitted and recorded_at > _seconds(job["ended_at"]) + 0.001

    def met_a_restart(self, job):
        began, ended = (_seconds(job[name]) for name in ("created_at", "ended_at"))
        return any(c["from"] <= ended and began <= c["to"] + AFTERMATH for c in self.restarts)


def _seconds(text):
    return datetime.fromisoformat(text).timestamp()


def the_plan_was_carried_out(run):
    (plan,) = run.read("plan")
    sent = {request["mark"] for request in run.requests}
    if not sent or set(plan["marks"]) - sent:
        yield f"only {len(sent)} of {len(plan['marks'])} jobs were sent"
    hits = {fault["name"] for fault in run.read("faults")}
    for name, planned in plan["faults"].items():
        if name not in hits and not (name in MAY_MISS and planned <= 2):
            yield f"{name} never hit"


def nothing_is_forgotten_or_made_up(run):
    for request in run.requests:
        ids = [job["id"] for job in run.by_mark.get(request["mark"], ())]
        if len(ids) > 1 or (request["id"] and ids != [request["id"]]):
            yield f"{request['mark']} was acknowledged as {request['id']}, and is stored as {ids}"
    asked = {request["mark"] for request in run.requests}
    for mark in sorted(run.by_mark.keys() - asked):
        yield f"nobody asked for {mark}"
    for mark in sorted({mark for _, mark in run.lines} - run.by_mark.keys()):
        yield f"{mark} ran, and the service has no such job"


def nothing_runs_twice(run):
    for (word, mark), lines in run.lines.items():
        if word == "start" and len(lines) > 1:
            yield f"{mark} ran {len(lines)} times"


def results_are_right(run):
    for request, job in run.accepted():
        mark, outcome = request["mark"], job["outcome"]
        said = f"{mark} (job {job['id']}) is {outcome or job['state']} ({job['reason']})"
        if outcome in ("succeeded", "exit_nonzero"):
            right = "exit_nonzero" if request["status"] else "succeeded"
            if not (run.count("start", mark) and run.count("end", mark)):
                yield f"{said}, but did not run to its end"
            if (outcome, job["exit_code"]) != (right, request["status"]):
                yield f"{said} with {job['exit_code']}, but exits with {request['status']}"
            if job["stdout"] != f"output of {mark}\n":
                yield f"{said}, with the output {job['stdout']!r}"
        elif not outcome:
            yield said
        elif (outcome, request["kind"]) != ("cancelled", "cancelled"):
            logged, native_id = run.slurm_logged(job), job["native_id"] or ""
            is_killed = "CANCELLED" in logged or native_id.partition("_")[0] in run.killed_by_slurm
            # A launch that fails is requeued if it can be, and Slurm logs that as PENDING.
            has_failed = bool(logged & {"FAILED", "PENDING"})
            is_back = "PENDING" in logged or run.starts[native_id] > 1
            was_cut_short = run.count("start", mark) and not run.count("end", mark)
            was_slurms_doing = {
                "lost": "COMPLETED" not in logged and run.was_dropped(job),
                "node_failure": "NODE_FAIL" in logged or (is_back and was_cut_short),
                "cancelled": is_killed and native_id not in run.killed_by_us,
                "start_failure": has_failed and not run.count("start", mark),
                "signal": "COMPLETED" not in logged and not run.count("end", mark),
            }
            if not was_slurms_doing.get(outcome):
                yield f"{said}, though Slurm has logged {sorted(logged)}"
            if outcome in ("cancelled", "node_failure") and run.ended_before_the_verdict(job):
                yield f"{said}, though it had ended before Slurm said so"
            if not run.met_a_restart(job):
                yield f"{said}, though Slurm had not been restarted"
        if outcome and job["state"] != STATES.get(outcome, "Failed"):
            yield f"{said}, in the state {job['state']}"


def jobs_run_as_their_users_and_in_turn(run):
    for request, job in run.accepted():
        mark = request["mark"]
        for place, account in run.lines.get(("start", mark), ()):
            if {account, job["owner"]} != {request["account"]}:
                yield f"{mark} of {request['account']} ran as {account}, for {job['owner']}"
            if request["kind"] == "held" and place < run.lines["release", mark][0][0]:
                yield f"{mark} started before its release"
            if any(place < end for end, _ in run.lines.get(("end", request.get("after")), ())):
                yield f"{mark} started before {request['after']} had ended"


def results_are_delivered_once(run):
    for request, job in run.accepted():
        if request["kind"] == "staged":
            path = run.directory / "delivered" / request["mark"]
            text = path.read_text() if path.exists() else None
            is_excused = text is None and job["state"] != "Finished"
            if text != f"made from input of {request['mark']}\n" and not is_excused:
                yield f"{request['mark']} has delivered {text!r}"


def sweeps_agree_with_their_members(run):
    members = defaultdict(Counter)
    for job in run.jobs.values():
        members[job["parent"]][job["state"]] += 1
    for sweep in (job for job in run.jobs.values() if job["members"]):
        if +Counter(sweep["members"]) != members[sweep["id"]] or not sweep["outcome"]:
            yield f"sweep {sweep['id']} is {sweep['state']} with {sweep['members']}"


def transitions_are_legal(run):
    for earlier, later in pairwise(event["number"] for event in run.events):
        if later <= earlier:
            yield f"event {later} follows event {earlier}"
    histories = defaultdict(list)
    for event in run.events:
        histories[event["job"]].append(event)
    for job in run.jobs.values():
        states = [event["state"] for event in histories[job["id"]]]
        if states[:1] != ["Pending"] or any(b not in NEXT.get(a, ()) for a, b in pairwise(states)):
            yield f"job {job['id']} went through {states}"
        elif any(histories[job["id"]][-1][name] != job[name] for name in RESULT):
            yield f"job {job['id']} is not as its last event says"


def notifications_come_in_order(run):
    """After a crash they may go back and come again, but never skip ahead."""
    notifications = run.read("notifications")
    for subscription in run.read("subscriptions"):
        account = subscription["account"]
        due = [
            event
            for event in run.events
            if run.jobs.get(event["job"], {}).get("owner") == account
            and (event["outcome"] or not subscription["ends_only"])
        ]
        places = {event["number"]: place for place, event in enumerate(due)}
        reached = -1
        for event in (each["event"] for each in notifications if each["account"] == account):
            if (place := places.get(event["number"])) is None or event != due[place]:
                yield f"{account} was told of an event that is not in the log: {event}"
                continue
            if place > reached + 1:
                yield f"{account} got event {event['number']} before {due[reached + 1]['number']}"
            reached = max(reached, place)
        if reached + 1 < len(due):
            yield f"{account} never got event {due[reached + 1]['number']}"


def the_scheduler_is_empty(run):
    for line in run.read("queue"):
        yield f"the scheduler still has {line}"


def trouble_is_reported_as_an_outage(run):
    for refusal in run.read("refusals"):
        if refusal["status"] != 503:
            yield f"{refusal['request']} got {refusal['status']}: {refusal['text']}"
    log = (run.directory / "service.log").read_text()
    if tracebacks := len(re.findall(r"Traceback \(most recent call last\)", log)):
        yield f"the service's log has {tracebacks} tracebacks"


RULES = (
    the_plan_was_carried_out,
    nothing_is_forgotten_or_made_up,
    nothing_runs_twice,
    results_are_right,
    jobs_run_as_their_users_and_in_turn,
    results_are_delivered_once,
    sweeps_agree_with_their_members,
    transitions_are_legal,
    notifications_come_in_order,
    the_scheduler_is_empty,
    trouble_is_reported_as_an_outage,
)


def figures(run):
    def listed(words):
        return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common())

    notified = [(each["account"], each["event"]["number"]) for each in run.read("notifications")]
    acknowledged = sum(request["id"] is not None for request in run.requests)
    kinds = listed(request["kind"] for request in run.requests)
    yield f"jobs: {len(run.requests)} sent, {acknowledged} acknowledged ({kinds})"
    yield f"faults: {listed(fault['name'] for fault in run.read('faults'))}"
    yield f"outcomes: {listed(job['outcome'] for _, job in run.accepted())}"
    starts = (f"jobs started {run.count('start', r['mark'])}x" for r in run.requests)
    yield f"runs: {listed(starts)}"
    overruled = (
        j for r, j in run.accepted() if run.count("end", r["mark"]) and r["kind"] != "cancelled"
    )
    yield f"ran to the end, yet not Finished: {sum(j['state'] != 'Finished' for j in overruled)}"
    yield f"submitted more than once: {sum(job['attempts'] > 1 for _, job in run.accepted())}"
    yield f"replies of 503: {sum(each['status'] == 503 for each in run.read('refusals'))}"
    yield f"events: {len(run.events)}"
    yield f"notifications: {len(notified)}, {len(notified) - len(set(notified))} of them repeats"


def main(directory):
    run = Run(Path(directory))
    print(*figures(run), sep="\n")
    broken = {rule.__name__.replace("_", " "): list(rule(run)) for rule in RULES}
    for rule, breaches in broken.items():
        print(f"BROKEN ({len(breaches)}): {rule}" if breaches else f"holds: {rule}")
        for breach in breaches[:10]:
            print(f"    {breach}")
    return any(broken.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
