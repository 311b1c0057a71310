"""The users: they send the plan's requests over plain HTTP, and note what they were told."""

import contextlib
import http.client
import json
import time

from soak.receiver import TOKEN

_PATIENCE = 180


class Api:
    def __init__(self, port, token, evidence):
        self._port, self._token, self._evidence = port, token, evidence

    def once(self, method, path, body=None, key=None):
        """The reply's body, or None if there is an outage."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        headers |= {"Idempotency-Key": key} if key else {}
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, 60)) as to:
                to.request(method, f"/api/v1{path}", body and json.dumps(body), headers)
                reply = to.getresponse()
                text = reply.read().decode()
        except (OSError, http.client.HTTPException):
            return None
        if reply.status >= 300:
            problem = {"request": f"{method} {path}", "status": reply.status, "text": text}
            self._evidence.note("refusals", problem | {"at": time.time()})
        if reply.status >= 500:
            return None
        is_json = "json" in reply.headers.get("Content-Type", "")
        return json.loads(text) if is_json else text

    def __call__(self, method, path, body=None, key=None):
        deadline = time.monotonic() + _PATIENCE
        while (reply := self.once(method, path, body, key)) is None:
            assert time.monotonic() < deadline, f"no answer to {method} {path} in {_PATIENCE} s"
            time.sleep(0.2)
        return reply


class User:
    def __init__(self, api, evidence, place, inputs):
        """`place` has the program, and gets the results. `inputs` is a URL."""
        self.api, self._evidence, self._place, self._inputs = api, evidence, place, inputs
        self._latest = None
        """The mark and id of a job that another can depend on."""

    def send(self, request):
        time.sleep(request.delay)
        sent = time.time()
        ids, facts = getattr(self, f"_{request.kind}")(*request.tasks)
        facts |= {"kind": request.kind, "account": request.account}
        facts |= {"sent": sent, "answered": time.time()}
        self._evidence.note(
            "requests",
            *(
                {"mark": task.mark, "status": task.status, "id": job_id, **facts}
                for task, job_id in zip(request.tasks, ids, strict=True)
            ),
        )

    def _job(self, argument, **fields):
        return {
            "executable": str(self._place / "job.sh"),
            "arguments": [argument],
            "labels": {"task": argument},
            "clean_environment": True,
            **fields,
        }

    def _submit(self, task, **fields):
        return self.api("POST", "/jobs", self._job(task.argument, **fields), task.mark)["id"]

    def _sweep(self, *tasks):
        job = self._job("{task}", sweep={"task": [task.argument for task in tasks]})
        sweep = self.api("POST", "/jobs", job, tasks[0].mark)["id"]
        return range(sweep + 1, sweep + 1 + len(tasks)), {"sweep": sweep}

    def _bulk(self, *tasks):
        jobs = {"jobs": [self._job(task.argument) for task in tasks]}
        results = self.api("POST", "/bulk/jobs", jobs, tasks[0].mark)["results"]
        return [result["id"] for result in results], {}

    def _single(self, task):
        self._latest = task.mark, (job_id := self._submit(task))
        return [job_id], {}

    def _keyless(self, task):
        """It cannot be sent again, and so may stay unacknowledged."""
        return [(self.api.once("POST", "/jobs", self._job(task.argument)) or {}).get("id")], {}

    def _staged(self, task):
        source = {"source": f"{self._inputs}/{task.mark}", "credential": {"token": TOKEN}}
        # An append shows a delivery that is made twice.
        target = {"target": (self._place / "delivered" / task.mark).as_uri(), "creation": "append"}
        staging = [{"file": "input", **source}, {"file": "result", **target}]
        return [self._submit(task, staging=staging)], {}

    def _cancelled(self, task):
        job_id = self._submit(task)
        time.sleep(task.seconds / 2)
        self.api("POST", "/bulk/cancel", {"ids": [job_id]})
        return [job_id], {}

    def _held(self, task):
        job_id = self._submit(task, hold=True)
        time.sleep(task.seconds / 2)
        with (self._place / "runs").open("a") as runs:
            runs.write(f"release {task.mark} - {time.time()} - -\n")
        self.api("POST", f"/jobs/{job_id}/release")
        return [job_id], {}

    def _dependent(self, task):
        mark, job_id = self._latest or (None, None)
        job = self._job(task.argument, after_any=[job_id] if job_id else [])
        # It is refused if the service has forgotten the other job, which is for the checker.
        return [self.api("POST", "/jobs", job, task.mark).get("id")], {"after": mark}
