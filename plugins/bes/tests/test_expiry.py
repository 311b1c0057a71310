"""What becomes of a forwarded job's results when it is removed here."""

from datetime import UTC, datetime, timedelta

from support import eventually, sh
from support.forwarding import table_for
from support.service import serving


def test_only_a_request_removes_the_far_sides_results(start_service, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("far"), {}) as far:
        front = start_service({"backends.rest": table_for(far, besgate=True), "jobs.keep_for": 5})
        kept = front.client.submit(sh("echo result"))
        end = datetime.now(UTC) + timedelta(seconds=4.5)
        asked = front.client.submit(sh("echo result", termination_time=end))
        eventually(lambda: front.client.get(asked.id).native_id)
        far_id = int(front.client.wait(kept.id, 60).native_id)
        eventually(lambda: not list(front.client.jobs()))
        assert [job.id for job in far.client.jobs()] == [far_id]
        assert far.client.output(far_id) == b"result\n"
