"""Judges a soak by the files that it has left:  python -I -S checker.py DIRECTORY

It imports nothing of besgate's, and holds what the service says against what others wrote down.

    from the jobs        runs: a line as each program starts, lives and ends; results.jsonl: what is
                         in their working directories; delivered/: staged results
                         traces.jsonl: their claims and exit records, and Slurm's output for each
    from Slurm           jobcomp.txt and slurmctld.out: its logs; queue.jsonl: what it still holds
    from the users       requests.jsonl, refusals.jsonl, subscriptions.jsonl, notifications.jsonl
    from the harness     plan.jsonl, faults.jsonl, outages.jsonl
    from the service     jobs.jsonl, events.jsonl, service.log
"""

import json
import re
import sys
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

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
MAX_RESUBMISSIONS = 3
SLURMS_MEMORY = 5
"""Its MinJobAge. Without accounting, it can tell of an ended job for only so long."""
# Even a clean stop loses the launches that were on their way to the nodes.
RESTARTS = ("crash_scheduler", "stop_scheduler")
FULL, READ_ONLY, AWAY = "fill_jobs_disk", "make_jobs_disk_read_only", "take_jobs_disk_away"
LEAVE_SLURM_IN_SIGHT = (FULL, READ_ONLY, AWAY, "jump_clock", "fail_receiver")


class Line(NamedTuple):
    place: int
    account: str
    at: float
    native_id: str
    directory: str


class Run:
    def __init__(self, directory):
        self.directory = directory
        self.requests, self.events = self.read("requests"), self.read("events")
        self.jobs = {job["id"]: job for job in self.read("jobs")}
        self.lines = defaultdict(list)
        """Those of `runs`, by word and mark."""
        for place, line in enumerate((directory / "runs").read_text().splitlines()):
            word, mark, account, at, *where = line.split()
            self.lines[word, mark].append(Line(place, account, float(at), *where))
        self.faults, (self.plan,) = self.read("faults"), self.read("plan")
        self.outages, self.notifications = self.read("outages"), self.read("notifications")
        self.results = {result["directory"]: result["text"] for result in self.read("results")}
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
        self.given = defaultdict(set)
        """Slurm's ids for each job, by the service's log, which no restore takes back."""
        log = (directory / "service.log").read_text()
        for job_id, native_id in re.findall(r'"job": (\d+),.*"native_id": "([\d_]+)"', log):
            self.given[int(job_id)].add(native_id)
        self.by_mark = self._find_marks()
        self.called_ended = {}
        """When each job first was, even if a restore has undone that."""
        for event in (*self.events, *(each["event"] for each in self.notifications)):
            if event["outcome"]:
                at = self._true_time(event["at"])
                self.called_ended[event["job"]] = min(at, self.called_ended.get(event["job"], at))

    def _find_marks(self):
        """A job from after a backup may have no label. With no other clue, its mark is None."""
        by_id = {request["id"]: request["mark"] for request in self.requests}
        by_directory = {each[0].directory: mark for (_, mark), each in self.lines.items()}
        by_mark = defaultdict(list)
        for job in self.jobs.values():
            if not job["members"]:
                label = job["labels"].get("task", "").partition(" ")[0]
                by_mark[label or by_id.get(job["id"], by_directory.get(job["directory"]))] += [job]
        return by_mark

    def _true_time(self, text):
        """By the machine's clock, of what the service has stamped with its own."""
        at = _seconds(text)
        jumps = (fault for fault in self.faults if fault["name"] == "jump_clock")
        return next((at - jump["by"] for jump in jumps if at > jump["from"] + jump["by"]), at)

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
        home, ends = Path(job["directory"]).parent, []
        for native_id in {job["native_id"] or "", *self.holders(job)}:
            whole = f"{native_id.partition('_')[0]}_*"
            if "_" in native_id:
                ends += self._logged[native_id, home.parent] + self._logged[whole, home.parent]
            else:
                ends += self._logged[native_id, home]
        return ends

    def slurm_ended(self, job):
        """Each end that Slurm has logged, with its time. PENDING is a requeue."""
        ends = (said for said in self._ends(job) if said["JobState"] != "PENDING")
        return [(said["JobState"], _seconds(said["EndTime"])) for said in ends]

    def holders(self, job):
        """The ids of Slurm's under which a script has taken one of the job's claims."""
        return {claim for claim in self.traces[job["id"]]["claims"] if not claim.startswith("-")}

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

    def during(self, names, began, ended):
        return [f for f in self.faults if f["name"] in names and _overlaps(f, began, ended)]

    def met(self, request, job, *names, aftermath=0):
        """The faults of these names that fell within the job's life."""
        ended = self.called_ended.get(job["id"], float("inf"))
        return self.during(names, request["sent"] - aftermath, ended)

    def met_a_restart(self, request, job):
        return self.met(request, job, *RESTARTS, aftermath=AFTERMATH)

    def came_after_a_backup(self, request):
        return self.during(["restore"], request["sent"], request["answered"])

    def slurm_could_tell(self, at):
        """Of an end at this time: whether the service could ask while Slurm knew of it."""
        # A crash takes Slurm back to before the end, and its accounting may never hear of it.
        window = at - 1, at + 1 + SLURMS_MEMORY
        if self.plan["accounting"]:
            return not self.during(RESTARTS, *window)
        blinding = [fault for fault in self.faults if fault["name"] not in LEAVE_SLURM_IN_SIGHT]
        return not any(_overlaps(each, *window) for each in (*blinding, *self.outages))


def _overlaps(span, began, ended):
    return span["from"] <= ended and began <= span["to"]


def _said(request, job):
    fate = job["outcome"] or job["state"]
    return f"{request['mark']} (job {job['id']}) is {fate} ({job['reason']})"


def _seconds(text):
    return datetime.fromisoformat(text).timestamp()


def the_plan_was_carried_out(run):
    plan, sent = run.plan, {request["mark"] for request in run.requests}
    if not sent or set(plan["marks"]) - sent:
        yield f"only {len(sent)} of {len(plan['marks'])} jobs were sent"
    hits = {fault["name"] for fault in run.faults}
    for name, planned in plan["faults"].items():
        if name not in hits and not (name in MAY_MISS and planned <= 2):
            yield f"{name} never hit"
    for fault in run.faults:
        if fault.get("refusal"):
            yield f"{fault['name']} was refused: {fault['refusal']}"


def nothing_is_forgotten_or_made_up(run):
    for request in run.requests:
        ids = [job["id"] for job in run.by_mark.get(request["mark"], ())]
        if len(ids) > 1 or (request["id"] and ids != [request["id"]]):
            yield f"{request['mark']} was acknowledged as {request['id']}, and is stored as {ids}"
    asked = {request["mark"] for request in run.requests}
    for mark in sorted(run.by_mark.keys() - asked - {None}):
        yield f"nobody asked for {mark}"
    unanswered = (request for request in run.requests if request["mark"] not in run.by_mark)
    nameless = [job["id"] for job in run.by_mark.get(None, ())]
    if len(nameless) > sum(bool(run.came_after_a_backup(request)) for request in unanswered):
        yield f"nobody asked for the jobs {nameless}"
    for mark in sorted({mark for _, mark in run.lines} - run.by_mark.keys()):
        yield f"{mark} ran, and the service has no such job"


def nothing_runs_twice(run):
    for (word, mark), lines in run.lines.items():
        if word == "start" and len(lines) > 1:
            yield f"{mark} ran {len(lines)} times"


def jobs_are_submitted_again_at_most_three_times(run):
    """Each restore may cost one more, as it has to give up what may be queued."""
    for request, job in run.accepted():
        ids = run.given[job["id"]] | run.holders(job)
        if len(ids) > 1 + MAX_RESUBMISSIONS + len(run.met(request, job, "restore")):
            yield f"{request['mark']} was given to Slurm as {sorted(ids)}"


def results_are_right(run):
    for request, job in run.accepted():
        mark, outcome, said = request["mark"], job["outcome"], _said(request, job)
        if outcome in ("succeeded", "exit_nonzero"):
            right = "exit_nonzero" if request["status"] else "succeeded"
            if not (run.count("start", mark) and run.count("end", mark)):
                yield f"{said}, but did not run to its end"
            if (outcome, job["exit_code"]) != (right, request["status"]):
                yield f"{said} with {job['exit_code']}, but exits with {request['status']}"
            if job["stdout"] != ("" if run.count("no_output", mark) else f"output of {mark}\n"):
                yield f"{said}, with the output {job['stdout']!r}"
        elif not outcome:
            yield said
        elif outcome in ("rejected", "staging"):
            if not _could_not_go_on(run, request, job):
                yield f"{said}, though nothing kept it from going on"
        elif (outcome, request["kind"]) != ("cancelled", "cancelled"):
            yield from (f"{said}, though {fact}" for fact in _against_slurm(run, request, job))
        if outcome and job["state"] != STATES.get(outcome, "Failed"):
            yield f"{said}, in the state {job['state']}"


def _could_not_go_on(run, request, job):
    """A job from after a backup has no description to be submitted or staged by."""
    mark, is_unknown = request["mark"], run.came_after_a_backup(request)
    if job["outcome"] == "rejected":
        # One that Slurm had must be adopted, unless Slurm has lost it or failed to launch it.
        is_gone = run.met(request, job, *RESTARTS, FULL, READ_ONLY) or not run.given[job["id"]]
        return is_unknown and is_gone and not run.holders(job) and "never started" in job["reason"]
    had_no_room = not run.count("start", mark) and run.met(request, job, FULL)
    return request["kind"] == "staged" and (
        is_unknown or had_no_room or run.count("no_result", mark)
    )


def _against_slurm(run, request, job):
    """What speaks against an end that is put down to Slurm or to the nodes."""
    mark, outcome, native_id = request["mark"], job["outcome"], job["native_id"] or ""
    logged, has_started = run.slurm_logged(job), run.count("start", mark)
    is_killed = "CANCELLED" in logged or native_id.partition("_")[0] in run.killed_by_slurm
    # A launch that fails is requeued if it can be, and Slurm logs that as PENDING.
    has_failed = bool(logged & {"FAILED", "PENDING"})
    is_back = "PENDING" in logged or run.starts[native_id] > 1
    was_submitted = native_id.partition("_")[0] in run.submitted
    was_dropped = was_submitted and not logged and "never started" in (job["reason"] or "")
    was_cut_short = has_started and not run.count("end", mark)
    has_no_record = "record" not in run.traces[job["id"]]
    was_slurms_doing = {
        "lost": was_submitted,  # which has a rule of its own
        "node_failure": "NODE_FAIL" in logged or (is_back and was_cut_short),
        "cancelled": is_killed and native_id not in run.killed_by_us,
        "start_failure": (has_failed or was_dropped) and not has_started,
        "signal": "COMPLETED" not in logged and run.holders(job) and not run.count("end", mark),
        "failed": "FAILED" in logged and "COMPLETED" not in logged and has_no_record,
    }
    if not was_slurms_doing.get(outcome):
        yield f"Slurm has logged {sorted(logged)}"
    if outcome in ("cancelled", "node_failure") and run.ended_before_the_verdict(job):
        yield "it had ended before Slurm said so"
    disks = {"start_failure": (FULL, READ_ONLY), "failed": (READ_ONLY,), "lost": (READ_ONLY,)}
    if not (run.met_a_restart(request, job) or run.met(request, job, *disks.get(outcome, ()))):
        yield "neither Slurm nor the nodes' disk was in trouble"


def lost_is_the_last_resort(run):
    for request, job in run.accepted():
        if job["outcome"] == "lost":
            if "record" in run.traces[job["id"]]:
                yield f"{_said(request, job)}, though it has an exit record"
            if not run.holders(job):
                yield f"{_said(request, job)}, though its claims show that it never started"
            if told := [state for state, at in run.slurm_ended(job) if run.slurm_could_tell(at)]:
                yield f"{_said(request, job)}, though Slurm could have told of {told}"


def programs_that_end_leave_a_record(run):
    """A full disk is no excuse, as the room is taken first. A script can be killed, though."""
    for request, job in run.accepted():
        ends, traces = run.lines.get(("end", request["mark"])), run.traces[job["id"]]
        if ends and "record" not in traces:
            began, ended = run.lines["start", request["mark"]][0].at, ends[0].at
            may_be_killed = request["kind"] == "cancelled" or run.met_a_restart(request, job)
            if run.during([READ_ONLY], began, ended + 1):
                continue
            if not may_be_killed or "COMPLETED" in run.slurm_logged(job):
                yield f"{request['mark']} ran to its end, and left no exit record"


def nothing_is_called_ended_while_it_runs(run):
    for request, job in run.accepted():
        if not (called := run.called_ended.get(job["id"])):
            continue
        words = ("start", "alive", "end")
        signs = [line.at for word in words for line in run.lines.get((word, request["mark"]), ())]
        if (late := max(signs, default=0) - called) > 0.001:
            yield f"{_said(request, job)}, but its program ran {late:.1f} s after that"
        # After a crash, Slurm believes in jobs that have long ended.
        first = min((at for _, at in run.slurm_ended(job)), default=0)
        if signs and first > called and not run.during(RESTARTS, min(signs) - AFTERMATH, first):
            yield f"{_said(request, job)}, but Slurm ended it only later"


def no_result_is_deleted(run):
    for request in run.requests:
        mark = request["mark"]
        for end in () if run.count("no_result", mark) else run.lines.get(("end", mark), ()):
            source = f"input of {mark}" if request["kind"] == "staged" else "nothing"
            if (text := run.results.get(end.directory)) != f"made from {source}\n":
                yield f"the result of {mark} in {end.directory} is {text!r}"


def what_users_were_told_survives_a_restore(run):
    for event in (each["event"] for each in run.notifications):
        job = run.jobs.get(event["job"])
        if job and event["state"] == "Finished" and any(event[n] != job[n] for n in RESULT):
            yield f"job {job['id']} was {event['outcome']}, but is {[job[n] for n in RESULT]}"


def jobs_run_as_their_users_and_in_turn(run):
    for request, job in run.accepted():
        mark = request["mark"]
        for place, account, *_ in run.lines.get(("start", mark), ()):
            if {account, job["owner"]} != {request["account"]}:
                yield f"{mark} of {request['account']} ran as {account}, for {job['owner']}"
            if request["kind"] == "held" and place < run.lines["release", mark][0].place:
                yield f"{mark} started before its release"
            if any(place < end.place for end in run.lines.get(("end", request.get("after")), ())):
                yield f"{mark} started before {request['after']} had ended"


def results_are_delivered_once(run):
    for request, job in run.accepted():
        if request["kind"] == "staged":
            path = run.directory / "delivered" / request["mark"]
            text = path.read_text() if path.exists() else None
            is_excused = text is None and job["state"] != "Finished"
            is_excused |= not text and bool(run.count("no_result", request["mark"]))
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
    """After a crash they may go back and come again, but never skip ahead.

    A restore drops the events since its backup from the log, and only those.
    """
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
        for told in (each for each in run.notifications if each["account"] == account):
            event = told["event"]
            if (place := places.get(event["number"])) is None or event != due[place]:
                if place is not None or not run.during(["restore"], told["at"] - 1, told["at"]):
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


def _came_too_late(run, refusal):
    """A release of a job that has ended, as when it is sent again after an outage."""
    release = re.fullmatch(r"POST /jobs/(\d+)/release", refusal["request"])
    ended = release and run.called_ended.get(int(release[1]))
    return refusal["status"] == 409 and ended and ended < refusal["at"]


def trouble_is_reported_as_an_outage(run):
    for refusal in run.read("refusals"):
        if refusal["status"] != 503 and not _came_too_late(run, refusal):
            yield f"{refusal['request']} got {refusal['status']}: {refusal['text']}"
    log = (run.directory / "service.log").read_text()
    if tracebacks := len(re.findall(r"Traceback \(most recent call last\)", log)):
        yield f"the service's log has {tracebacks} tracebacks"


RULES = (
    the_plan_was_carried_out,
    nothing_is_forgotten_or_made_up,
    nothing_runs_twice,
    jobs_are_submitted_again_at_most_three_times,
    results_are_right,
    lost_is_the_last_resort,
    programs_that_end_leave_a_record,
    nothing_is_called_ended_while_it_runs,
    no_result_is_deleted,
    what_users_were_told_survives_a_restore,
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

    notified = [(each["account"], each["event"]["number"]) for each in run.notifications]
    acknowledged = sum(request["id"] is not None for request in run.requests)
    kinds = listed(request["kind"] for request in run.requests)
    yield f"jobs: {len(run.requests)} sent, {acknowledged} acknowledged ({kinds})"
    yield f"faults: {listed(fault['name'] for fault in run.faults)}"
    yield f"outcomes: {listed(job['outcome'] for _, job in run.accepted())}"
    starts = (f"jobs started {run.count('start', r['mark'])}x" for r in run.requests)
    yield f"runs: {listed(starts)}"
    overruled = (
        j for r, j in run.accepted() if run.count("end", r["mark"]) and r["kind"] != "cancelled"
    )
    yield f"ran to the end, yet not Finished: {sum(j['state'] != 'Finished' for j in overruled)}"
    ends = [line.at for (word, _), lines in run.lines.items() if word == "end" for line in lines]
    names = FULL, READ_ONLY, AWAY, "jump_clock", "restore"
    amid = (f["name"] for at in ends for f in run.during(names, at, at))
    yield f"programs that ended during a fault: {listed(amid)}"
    later = (job["outcome"] for r, job in run.accepted() if run.came_after_a_backup(r))
    yield f"accepted between a backup and its restore: {listed(later)}"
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
