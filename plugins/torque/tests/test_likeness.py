"""A job is like one of `qsub`'s, on the stand-in."""

import pytest

from besgate.backend import Rejected, open_driver
from support.recordings import handle
from support.stand_in_cases import PosixBatchCases, array


class TestTorque(PosixBatchCases):
    driver = "torque"

    @pytest.mark.parametrize(("umask", "mode"), [("027", 0o640), ("18", 0o644)])
    def test_umask_is_that_of_the_output_files_alone(self, run, tmp_path, umask, mode):
        _, files = run(f"-W umask={umask} -j oe -o log", body="umask")
        assert (files, (tmp_path / "log").stat().st_mode & 0o777) == ({"log": "0077\n"}, mode)

    def test_an_arrays_ids_are_torques(self, run, service):
        job, files = run("-N a -t 0,3-4%1 -j oe", body="echo $PBS_JOBID")
        n = service.client.get(job.member_ids[0]).native_id.partition("[")[0]
        assert files == {f"a.o{n}-{i}": f"{n}[{i}].head\n" for i in (0, 3, 4)}
        assert job.notices == ()

    def test_a_script_for_pbs_pro_has_no_other_jobs_id(self, run):
        job, files = run("-J 1-2 -j oe -o ^array_index^", body="echo $PBS_ARRAY_ID $PBS_JOBID")
        n = 4_230_000_000 + job.id
        assert files == {f"{i}": f"{n}[] {n}[{i}]\n" for i in (1, 2)}


def test_ranges():
    options = open_driver("torque", {}).array_options(array(0, 1, 2, 5, 7, 8, throttle=2))
    assert options == {"t": "0-2,5,7-8%2"}


@pytest.mark.parametrize(
    ("submission", "cause"),
    [(array(1, 100_000), "no index over"), (array(*range(301)), "more than 300")],
)
def test_rejections(submission, cause):
    with pytest.raises(Rejected, match=cause):
        open_driver("torque", {}).array_options(submission)


@pytest.mark.parametrize(("holds", "phase"), [("", "queued"), ("u", "held")])
def test_a_member_that_waits_for_its_throttle_is_not_held(holds, phase):
    listing = (
        f"Job Id: 7[0].head\n    Job_Name = a.bg1-0\n    job_state = H\n    Hold_Types = {holds}\n"
    )
    (report,) = open_driver("torque", {}).reports(listing)
    assert (report.tag, report.phase) == ("bg1x0", phase)


def test_the_output_file_of_index_0():
    assert open_driver("torque", {}).output_file(handle("7[0]", "bg1x0")).name.endswith(".out-0")
