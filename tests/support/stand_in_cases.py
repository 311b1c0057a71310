"""What makes a job like one of its scheduler's own command, for each stand-in."""

import shlex

import attrs
import pytest

from besgate import Job, Resources
from besgate.backend import CommandOutput
from besgate.model import Surroundings
from besgate.model.surroundings import pack_variables
from besgate.process.login import Login
from support import stand_in
from support.dialects import read, script, written
from support.recordings import replaying, submission


def shell(**variables):
    return Surroundings(
        account=Login.current().user,
        variables=pack_variables({"PATH": "/of/the/shell:/usr/bin:/bin"} | variables),
        limits={"nofile": 123, "stack": 1 << 22, "core": -1},
        umask=0o027,
        host="login7",
    )


def array(*indices, throttle=None):
    return attrs.evolve(submission(len(indices)), indices=indices, throttle=throttle)


class StandInCases:
    driver: str
    prefix: str
    submit_program: str
    accepted: str
    """What that prints for a job."""
    overrun: str
    """How the scheduler's line about the wall time begins."""

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, tmp_path_factory):
        with stand_in.serving(cls.driver, tmp_path_factory) as service:
            yield service

    @pytest.fixture
    def run(self, service, tmp_path):
        """Gives the job that has ended, and the files that it has left."""

        def run(*directives, body, **fields):
            job = script(self.prefix, *directives, body=body, submit_directory=str(tmp_path))
            ended = service.run(attrs.evolve(job, **fields))
            assert ended.outcome == "succeeded", ended.reason
            return ended, written(tmp_path)

        return run

    def test_only_warnings_are_notices(self, service):
        assert service.run(Job("true", clean_environment=True)).notices == ()
        program, warning = service.commands / self.submit_program, "Your project is nearly spent"
        text = program.read_text()
        program.write_text(text.replace("\n", f"\necho {shlex.quote(warning)} >&2\n", 1))
        try:
            assert service.run(Job("true", clean_environment=True)).notices == (warning,)
        finally:
            program.write_text(text)

    def test_the_reason_for_a_kill_is_in_the_log(self, service):
        limit = Resources(wall_time=5)
        job = service.run(Job("sleep", ["300"], resources=limit, clean_environment=True))
        assert job.outcome == "time_limit"
        assert service.client.output(job.id, "stderr").decode().count(self.overrun) == 1

    def test_the_submit_command_has_the_group(self):
        backend, groups = replaying(self.driver), []

        def run(argv, group=None, **_):
            groups.append(group)
            return CommandOutput(argv[0], 0, self.accepted, "")

        backend.run = run
        (native_id,) = backend.submit([attrs.evolve(submission(), group="lab")])
        assert (groups, native_id.warnings) == (["lab"], ())


class PosixBatchCases(StandInCases):
    prefix, submit_program, accepted = "#PBS", "qsub", "7.head\n"
    overrun = "=>> PBS: job killed: walltime"

    def test_a_script_gets_only_what_qsub_copies(self, run):
        body = 'echo "$KEY|$TZ|$PBS_O_PATH|$PBS_O_TZ|${PBS_O_HOME-none}|$PBS_O_HOST|$(umask)"'
        body += "; [ $(ulimit -n) != 123 ]"
        job, files = run("-j oe -o log", body=body, surroundings=shell(KEY="k", TZ="CET"))
        assert files == {"log": "|UTC|/of/the/shell:/usr/bin:/bin|CET|none|login7|0077\n"}
        assert job.notices == ()

    def test_a_profiles_umask_does_not_open_the_output_to_others(self, run, service, tmp_path):
        (home := service.root / "home").mkdir()
        (home / ".profile").write_text("umask 022\n")
        text = (qsub := service.commands / "qsub").read_text()
        at_that_home = f'for last; do :; done; sed -i "1a HOME={home}" "$last"'
        qsub.write_text(text.replace("\n", f"\n{at_that_home}\n", 1))
        try:
            body = "umask; env | grep besgate_output || :"
            _, files = run("-j oe -o log", body=body, clean_environment=False)
        finally:
            qsub.write_text(text)
        assert (files, (tmp_path / "log").stat().st_mode & 0o777) == ({"log": "0022\n"}, 0o600)

    @pytest.mark.parametrize("option", ["-V", "-v KEY,TZ,PBS_JOBID,PBS_QUEUE,HOME"])
    def test_an_outer_jobs_variables_give_way(self, run, option):
        outer = shell(KEY="k", TZ="CET", PBS_JOBID="99.far", PBS_QUEUE="outer", HOME="/other")
        body = "echo $KEY $TZ $PBS_JOBID $PBS_QUEUE $HOME"
        job, files = run(f"{option} -j oe -o log", body=body, surroundings=outer)
        assert files == {"log": f"k CET {job.native_id} {job.queue} {Login.current().home}\n"}

    def test_the_profile_is_read_after_all_variables(self):
        job = read(script("#PBS", "-V", surroundings=shell()), self.driver).job
        assert (job.surroundings.all_variables, job.surroundings.login) == (True, True)

    def test_a_script_does_not_change_to_the_shells_group(self):
        def has_group(job):
            whole = attrs.evolve(submission(), first_job=job, surroundings=shell())
            return replaying(self.driver).inheritance(whole).has_group

        assert (has_group(script("#PBS")), has_group(Job("true"))) == (False, True)

    @pytest.mark.parametrize(
        ("variables", "notice"),
        [
            ({"PBS_DEFAULT": "head.example.org:15001"}, None),
            (
                {"PBS_DEFAULT": "far"},
                "the job has gone to the server head, and $PBS_DEFAULT names far",
            ),
            ({"PBS_DPREFIX": "#Q"}, "only #PBS lines were read, whatever $PBS_DPREFIX says"),
        ],
    )
    def test_variables_that_steer_qsub(self, run, variables, notice):
        job, _ = run(body="true", surroundings=shell(**variables))
        assert job.notices == ((notice,) if notice else ())

    @pytest.mark.parametrize(
        ("body", "is_noticed"),
        [
            ("qselect -u me \\\n -N first", True),
            ('qstat | grep "$PBS_JOBNAME"', True),
            ("mkdir $PBS_JOBNAME\nqstat $PBS_JOBID\n # qselect -N first", False),
        ],
    )
    def test_looking_for_jobs_by_name(self, body, is_noticed):
        notices = read(script("#PBS", "-N a", body=body), self.driver).notices
        assert ["by name" in notice for notice in notices] == [True] * is_noticed
