"""A job is like one of `bsub`'s, on the stand-in."""

import pytest

from besgate import Job, Resources
from besgate.backend import Rejected, open_driver
from besgate.process.login import Login
from support.dialects import read, script
from support.stand_in_cases import StandInCases, array, shell

BODY = "echo $LSB_JOBID[$LSB_JOBINDEX]"


class TestLsf(StandInCases):
    driver, prefix, submit_program = "lsf", "#BSUB", "bsub"
    accepted = (
        "Job <30> is submitted to default queue <normal>.\n"
        " Job will be scheduled after Fri Dec 25 23:59:00 2026\n"
    )
    overrun = "TERM_RUNLIMIT: job killed"

    @pytest.mark.parametrize(
        ("options", "seen"),
        [
            ("", "a|b|"),
            ("-env none", "||"),
            ("-env A", "a||"),
            ("-env \"all, ~A, B='1, 2'\"", "|1, 2|"),
            ("-env none -env all", "a|b|"),
            ("-L /bin/bash -env all", "||"),
        ],
    )
    def test_variables_and_umask(self, run, options, seen):
        body = 'echo "$A|$B|$TERM|$(umask)"; [ $(ulimit -n) != 123 ]'
        _, files = run(f"{options} -o log", body=body, surroundings=shell(A="a", B="b", TERM="vt"))
        assert files == {"log": f"{seen}|0027\n"}

    def test_limits_go_only_on_request(self, run):
        _, files = run("-ul -o log", body="ulimit -n; ulimit -s", surroundings=shell())
        assert files == {"log": "123\n4096\n"}

    @pytest.mark.parametrize("names", ["all", "LSB_JOBID,LSB_QUEUE,LSB_HOSTS,HOME"])
    def test_an_outer_jobs_variables_give_way(self, run, names):
        outer = shell(LSB_JOBID="99", LSB_QUEUE="outer", LSB_HOSTS="far", HOME="/other")
        body = "echo $LSB_JOBID $LSB_QUEUE $LSB_HOSTS $HOME"
        job, files = run(f"-env {names} -o log", body=body, surroundings=outer)
        assert files == {"log": f"{job.native_id} normal {Login.current().home}\n"}

    @pytest.mark.parametrize(("listed", "indices"), [("3,4,9", (3, 4, 9)), ("5", (5,))])
    def test_an_arrays_ids_are_those_of_lsf(self, run, service, listed, indices):
        job, files = run(f"-J a[{listed}]%1 -o %J.%I", body=BODY)
        n = service.client.get(job.member_ids[0]).native_id.partition("[")[0]
        assert files == {f"{n}.{i}": f"{n}[{i}]\n" for i in indices}
        assert job.notices == ()

    def test_an_array_with_other_indices_has_no_jobs_id(self, run):
        job, files = run("-J a[2,1001] -o %J.%I", body=BODY)
        n = 4_230_000_000 + job.id
        assert files == {f"{n}.{i}": f"{n}[{i}]\n" for i in (2, 1001)}
        (notice,) = job.notices
        assert "the script needs $LSB_JOBID" in notice


@pytest.mark.parametrize(
    ("submission", "cause"),
    [(array(0, 1), "begin at 1"), (array(1, *range(3, 2000)), "no name of over")],
)
def test_rejections(submission, cause):
    with pytest.raises(Rejected, match=cause):
        open_driver("lsf", {}).preview(submission)


def test_variables_are_defaults_for_options():
    own = shell(LSB_DEFAULTQUEUE="q1", LSB_DEFAULTPROJECT="p1", LSB_DEFAULT_USERGROUP="g1")

    def asked(job):
        job = read(job, "lsf").job
        return job.resources.queue, job.resources.project, job.native["lsf"]["G"]

    assert asked(script("#BSUB", surroundings=own)) == ("q1", "p1", "g1")
    assert asked(script("#BSUB", "-q q2 -P p2 -G g2", surroundings=own)) == ("q2", "p2", "g2")
    command = Job("true", resources=Resources(queue="q3"), surroundings=own)
    assert asked(command) == ("q3", "p1", "g1")


def test_an_option_replaces_the_shells_limit():
    job = read(script("#BSUB", "-ul -S 8192", surroundings=shell()), "lsf").job
    assert (job.surroundings.limits, "ul" in job.native["lsf"]) == ({"nofile": 123}, False)


@pytest.mark.parametrize(
    ("body", "is_noticed"),
    [
        ('bsub -q a \\\n -w "done($LSB_JOBNAME)" next', True),
        ('bsub -w "done(7) && ended(first)" next', True),
        ('n=$(bjobs -J "$LSB_JOBNAME" | wc -l)', True),
        ('bsub -J next -w "done($LSB_JOBID)" next\n # bkill -J a\nbjobs -w', False),
    ],
)
def test_looking_for_jobs_by_name(body, is_noticed):
    notices = read(script("#BSUB", "-J a", body=body), "lsf").notices
    assert ["by name" in notice for notice in notices] == [True] * is_noticed
