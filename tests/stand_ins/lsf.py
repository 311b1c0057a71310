"""IBM LSF."""

import getopt
import json
import os
import sys
import tempfile
import time

from stand_ins.spool import read_array

_CAUSES = {
    "cancelled": "TERM_OWNER: job killed by owner",
    "time_limit": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "out_of_memory": "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit",
}
_STATES = {"queued": "PEND", "held": "PSUSP", "running": "RUN", "suspended": "USUSP"}
_SUSPENSIONS = {
    "USUSP": "The job was suspended by user",
    "SSUSP": "Waiting for re-scheduling after being resumed by user",
}
_MAX_ARRAY_SIZE = 1000
_SECONDS_TO_RESUME = 11


def _seconds(minutes):
    """The shortest limit passes in seconds, as a test waits for that one."""
    return 5 if minutes == "1" else int(minutes) * 60


class Lsf:
    def __init__(self, spool):
        self.spool = spool

    def unreachable(self, command):
        rest = ". Job not submitted." if command == "bsub" else ""
        return 255, "", f"Connection refused by server{rest}\n"

    def bsub(self, *arguments):
        words = [word for word in arguments if word not in ("-r", "-rn")]
        words = ["-p" if word == "-sp" else word for word in words]
        options = dict(getopt.getopt(words, "Hb:g:G:J:M:n:o:p:P:q:R:W:")[0])
        if (queue := options.get("-q", "normal")) not in ("normal", "stopped"):
            return 255, "", f"{queue}: No such queue. Job not submitted.\n"
        descriptor, script = tempfile.mkstemp(dir=self.spool.directory)
        with os.fdopen(descriptor, "w") as copy:
            copy.write(sys.stdin.read())
            os.fchmod(descriptor, 0o700)
        name, _, array = options["-J"].partition("[")
        indices, throttle = read_array(array) if array else ((), 0)
        if indices and not 0 < min(indices) <= max(indices) <= _MAX_ARRAY_SIZE:
            name, indices, throttle = options["-J"], (), 0
        os.umask(umask := os.umask(0))

        def own(number, index):
            ours = {"LSB_JOBID": number, "LSB_JOBINDEX": index or 0, "LSB_QUEUE": queue}
            ours["LSB_JOBNAME"] = f"{name}[{index}]" if index else name
            output = options.get("-o", os.devnull).replace("%I", str(index or 0))
            return {"environment": {**os.environ, **ours}, "output": output}

        number = self.spool.submit(
            own,
            indices=indices,
            throttle=throttle,
            umask=umask,
            last_words={ending: f"{cause}." for ending, cause in _CAUSES.items()},
            held="-H" in options,
            script=script,
            name=name,
            queue=queue,
            deferred="-b" in options or queue == "stopped",
            wall_time=_seconds(options.get("-W", 0)),
            memory=int(options.get("-M", "0").removesuffix("MB")) << 20,
        )
        where = "queue" if "-q" in options else "default queue"
        return 0, f"Job <{number}> is submitted to {where} <{queue}>.\n", ""

    def bjobs(self, *arguments):
        pairs, ids = getopt.getopt([word for word in arguments if word != "-json"], "asXwo:u:")
        options = dict(pairs)
        jobs = [j for j in self.spool.jobs().values() if not ids or {str(j.number), j.key} & {*ids}]
        if "-s" in options:
            return 0, "".join(map(self.suspension, jobs)), ""
        records = [self.record(job, options["-o"].upper().split()) for job in jobs]
        answer = {"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}
        return 0, json.dumps(answer, indent=2) + "\n", ""

    def suspension(self, job):
        row = self.record(job, ("JOBID", "STAT", "JOB_NAME"))
        reason = _SUSPENSIONS.get(row["STAT"])
        return f"{' '.join(row.values())}\n {reason};\n" if reason else ""

    @staticmethod
    def record(job, fields):
        state = _STATES.get(job.state, "DONE" if job.ending == "succeeded" else "EXIT")
        if state == "RUN" and time.time() < job.resumed_at + _SECONDS_TO_RESUME:
            state = "SSUSP"
        known = {
            "JOBID": str(job.number),
            "JOB_NAME": job.details["name"] + (f"[{job.index}]" if job.index else ""),
            "STAT": state,
            "QUEUE": job.details["queue"],
            "EXEC_HOST": "head" if job.started else "",
            "EXIT_CODE": {"exit_nonzero": "1", "signal": "137"}.get(job.ending, ""),
            "EXIT_REASON": _CAUSES.get(job.ending, ""),
            "RUN_TIME": f"{job.seconds:.0f} second(s)",
            "RUNTIMELIMIT": time.strftime("%H:%M:%S", time.gmtime(job.wall_time)),
        }
        return {field: known.get(field, "") for field in fields}

    def _for_each(self, ids, participle, act):
        jobs, output, errors = self.spool.jobs(), "", ""
        for key in ids:
            if key not in jobs:
                errors += f"Job <{key}>: No matching job found\n"
            elif jobs[key].state == "done":
                errors += f"Job <{key}>: Job has already finished\n"
            else:
                act(jobs[key])
                output += f"Job <{key}> is being {participle}\n"
        return 255 if errors else 0, output, errors

    def bkill(self, *ids):
        return self._for_each(ids, "terminated", lambda job: job.cancel())

    def bstop(self, *ids):
        return self._for_each(ids, "stopped", lambda j: j.suspend() if j.started else j.hold())

    def bresume(self, *ids):
        return self._for_each(ids, "resumed", lambda j: j.resume() if j.started else j.release())

    def bmod(self, *arguments):
        *words, key = arguments
        job, options = self.spool.jobs()[key], dict(zip(words[::2], words[1::2], strict=True))
        if job.state == "done":
            return 255, "", "Job has already finished. Job not modified.\n"
        if job.started:
            error = "Job parameters cannot be changed now; non-repetitive job is running"
            return 255, "", f"{error}. Job not modified.\n"
        if "-W" in options:
            job.wall_time = _seconds(options["-W"])
        return 0, f"Parameters of job <{key}> are being changed\n", ""

    def bhosts(self, *_):
        heading = "HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV"
        return 0, f"{heading}\nhead ok - 32 2 2 0 0 0\n", ""

    def lshosts(self, *_):
        heading = "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES"
        return 0, f"{heading}\nhead linux IntelI5 100.0 2 24105M - Yes (cs)\n", ""

    def lsload(self, *_):
        return 0, "HOST_NAME status r15s r1m r15m ut pg ls it tmp swp mem\n", ""

    def bqueues(self, *_):
        return 0, "QUEUE: normal\n  -- normal queue  This is the default queue.\n", ""
