"""The example backend, broken in the ways that real ones are. Each names the case to catch it."""

import os

import attrs
from besgate_toy import ToyBackend, report

from besgate.backend import BackendError, Capability, JobLines, Rejected, Unavailable
from besgate.model import Outcome


class Broken(ToyBackend):
    @property
    def dialect(self):
        return "toy", self.settings


class NamesTheWrongVariable(Broken):
    case, id_variable = "result[zero]", "JOB_ID"


class SpoilsTheProgram(Broken):
    """The case times out, and only the start note says why."""

    case = "suspend"

    def job_lines(self, submission):
        return JobLines(start="echo 'exit 1' >program.sh")


class SwallowsOutages(Broken):
    case = "outage"

    def find(self, handles):
        try:
            return super().find(handles)
        except BackendError:
            return []


class TrustsIdsAlone(Broken):
    case = "reused_id"

    def cancel(self, handles):
        self.call("/kill", [handle.native_id for handle in handles])
        return [None] * len(handles)


class LeavesWaitingJobs(Broken):
    case = "cancel_when_queued"

    def cancel(self, handles):
        return [None] * len(handles)


class LeavesRunningJobs(LeavesWaitingJobs):
    case = "cancel_when_running"


class AsksForEachJob(Broken):
    case = "constant_calls_per_poll"

    def poll(self, handles):
        return [found for handle in handles for found in self.find([handle])]


class RetriesRefusals(Broken):
    case = "rejection"

    def submit_one(self, submission):
        try:
            return super().submit_one(submission)
        except Rejected as error:
            raise Unavailable(str(error)) from None


class MistakesTheTimeLimit(Broken):
    case = "wall_time"

    def find(self, handles):
        found = super().find(handles)
        return [attrs.evolve(r, outcome=r.outcome and Outcome.CANCELLED) for r in found]


class MistakesAFailureForAKill(Broken):
    case = "report_of_a_failure"

    def find(self, handles):
        found = super().find(handles)
        return [attrs.evolve(r, outcome=r.outcome and Outcome.SIGNAL) for r in found]


class MistakesACancelForASuccess(Broken):
    case = "cancel_behind_our_back"
    capabilities = ToyBackend.capabilities | {Capability.CANCELS}

    def find(self, handles):
        found = super().find(handles)
        return [attrs.evolve(r, outcome=r.outcome and Outcome.SUCCEEDED) for r in found]


class DoesNotAwaitTheExitRecord(MistakesAFailureForAKill):
    case = "late_exit_record"


class CountsInMilliseconds(Broken):
    case = "usage"

    def find(self, handles):
        return [report(j | {"elapsed": j.get("elapsed", 0) * 1000}) for j in self.call("/jobs")]


class IgnoresTags(Broken):
    case = "find_by_tag"

    def find(self, handles):
        ids = {handle.native_id for handle in handles}
        return [found for found in super().find(handles) if found.native_id in ids]


class FailsOnUnknownIds(Broken):
    case = "purged_job"

    def poll(self, handles):
        if len(found := self.find(handles)) < len(handles):
            raise BackendError("invalid job id")
        return found


class LeaksItsEnvironment(Broken):
    case = "environment_of_the_service_stays_out"

    def call(self, path, body=None):
        return super().call(
            path, body | {"environment": dict(os.environ)} if path == "/submit" else body
        )


class Modest(Broken):
    """Sound, with nothing that is optional. No filter of its own honours `cpus`."""

    @property
    def dialect(self):
        return "modest", self.settings

    def find(self, handles):
        return [attrs.evolve(found, hosts=()) for found in super().find(handles)]


BROKEN = {cls.__name__: cls for cls in list(globals().values()) if hasattr(cls, "case")}
