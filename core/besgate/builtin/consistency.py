"""Refuses a job whose fields do not go together, once templates and defaults have filled it in."""

from besgate.hookspecs import Target, hookimpl, reads
from besgate.model import InvalidRequest, Job, UnsupportedFeature


@hookimpl(tryfirst=True)
@reads("resources", "warning_time", "warning_signal", all_with=("substitutions",))
def besgate_route(job: Job, target: Target) -> None:
    if job.warning_signal and not job.warning_time:
        raise InvalidRequest("a warning signal needs a warning_time", ["warning_signal"])
    if (seconds := job.warning_time) and seconds >= (job.resources.wall_time or 0):
        message = f"a warning {seconds} s before the end needs a longer wall_time than that"
        raise InvalidRequest(message, ["warning_time"])
    if job.substitutions and not target.forwards:
        _check_own_copies(job)


def _check_own_copies(job: Job) -> None:
    """A substitution in a shared directory would change the file for every job."""
    anchor = job.relative_to.get("working_directory")
    own = {each.name: not (each.mount_point or "/").startswith("/") for each in job.file_systems}
    works_at_home = own[anchor] if anchor else not (job.working_directory or "").startswith("/")
    for substitution in job.substitutions:
        if not (own[substitution.file_system] if substitution.file_system else works_at_home):
            message = f"{substitution.file} is not in a directory of the job's own"
            raise UnsupportedFeature(message, ["substitutions"])
