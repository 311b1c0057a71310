"""A job is like one of `qsub`'s, on the stand-in."""

import pytest

from besgate.backend import Rejected, open_driver
from support.stand_in_cases import PosixBatchCases, array, shell

BODY = "echo $PBS_ARRAY_ID $PBS_JOBID"


class TestPbsPro(PosixBatchCases):
    driver = "pbspro"

    def test_umask(self, run):
        _, files = run("-W umask=22 -j oe -o log", body="umask", surroundings=shell())
        assert files == {"log": "0022\n"}

    def test_an_arrays_ids_are_those_of_pbs(self, run, service):
        job, files = run("-N a -J 0-4:4%1 -j oe", body=BODY)
        n = service.client.get(job.member_ids[0]).native_id.partition("[")[0]
        assert files == {f"a.o{n}.{i}": f"{n}[] {n}[{i}].head\n" for i in (0, 4)}
        assert job.notices == ()

    def test_an_array_with_other_indices_has_no_jobs_id(self, run):
        job, files = run("-N a -j oe", body=BODY, sweep={"PBS_ARRAY_INDEX": [1, 2, 9]})
        n = 4_230_000_000 + job.id
        assert {name: text.split()[0] for name, text in files.items()} == {
            f"a.o{n}.{i}": f"{n}[]" for i in (1, 2, 9)
        }
        assert "the script uses $PBS_ARRAY_ID, and" in job.notices[0]


@pytest.mark.parametrize(
    ("submission", "expected"),
    [(array(5), "5-6:2"), (array(0, 1, 2, throttle=2), "0-2:1%2"), (array(1, 5, 9), "1-9:4")],
)
def test_ranges(submission, expected):
    assert open_driver("pbspro", {}).array_options(submission)["J"] == expected


def test_uneven_indices_are_rejected():
    with pytest.raises(Rejected, match="evenly spaced"):
        open_driver("pbspro", {}).array_options(array(0, 1, 999_999_999))
