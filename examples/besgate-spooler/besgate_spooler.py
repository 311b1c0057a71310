"""A besgate backend for task-spooler, whose command on Debian is `tsp`."""

import re
import socket
from collections.abc import Iterator, Sequence

from besgate.backend import (
    Capability,
    CommandBackend,
    CommandSettings,
    Deferred,
    Handle,
    Rejected,
    Report,
    Submission,
    Unavailable,
    reports_about,
    submitted_id,
    tag_of,
)
from besgate.hookspecs import Target, Translation, hookimpl, reads
from besgate.model import Job, Node, Outcome, Phase, Queue

# A line of `tsp -l`: id, state, output file, for an ended job its status and times, and [label].
LISTED = re.compile(r"^(\d+) +(\w+) .*?(?: (-?\d+) +\S+/\S+/\S+ +)?\[([\w.-]+)\]", re.MULTILINE)
PHASES = {"queued": Phase.QUEUED, "running": Phase.EXECUTING, "finished": Phase.DONE}
OUTCOMES = {"0": Outcome.SUCCEEDED, "-1": Outcome.SIGNAL}
ERRORS = ((Deferred, "queue full"), (Unavailable, "server didn't come up"))


@hookimpl
@reads("resources")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if target.driver != "spooler":
        return None
    return Translation(
        options={"N": str(job.resources.total_cpus)},
        honoured=frozenset({"cpus", "cpus_per_task"}),
    )


class SpoolerBackend(CommandBackend[CommandSettings]):
    programs = ("tsp",)
    capabilities = frozenset({Capability.QUEUEING, Capability.LISTING})
    has_operators = False
    cancel_harmless = "cannot be removed|not finished or not running"

    def submit_one(self, submission: Submission) -> str:
        # tsp would queue such a job for ever, and cannot remove the first job in its list.
        if int(submission.options["N"]) > (slots := self.slots()):
            raise Rejected(f"task-spooler has only {slots} slots")
        options = self.arguments({**submission.options, "L": submission.label, "B": ""})
        command = [self.program("tsp"), *options, "/bin/sh", str(submission.script)]
        output = self.run(command, group=submission.group)
        return submitted_id(output, r"(\d+)", ERRORS, submission.options)

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        listed = LISTED.findall(self.ask("tsp", "-l"))
        return reports_about(handles, (report(*job) for job in listed))

    def cancel_commands(self, jobs: Sequence[Report]) -> Iterator[Sequence[str]]:
        for job in jobs:
            yield "tsp", "-r" if job.phase is Phase.QUEUED else "-k", job.native_id

    def hides_jobs(self) -> str:
        return "each account has its own task-spooler"

    def nodes(self) -> Sequence[Node]:
        return [Node(name=socket.gethostname(), cpus=self.slots())]

    def queues(self) -> Sequence[Queue]:
        return []

    def slots(self) -> int:
        return int(self.ask("tsp", "-S"))


def report(native_id: str, state: str, status: str, label: str) -> Report:
    return Report(
        tag=tag_of(label),
        native_id=native_id,
        phase=PHASES.get(state),
        outcome=OUTCOMES.get(status, Outcome.EXIT_NONZERO) if status else None,
        hosts=() if state == "queued" else (socket.gethostname(),),
    )
