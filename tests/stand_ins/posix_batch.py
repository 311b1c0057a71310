"""PBS Pro and Torque. Whoever calls is an operator."""

import getopt
import os
import re
import time
from pathlib import Path

from stand_ins.spool import key_of, read_array

_DONE = 0, "", ""
_STATES = {"queued": "Q", "held": "H", "running": "R", "suspended": "S"}


def _clock(seconds):
    return time.strftime("%H:%M:%S", time.gmtime(seconds))


def overrun(seconds, limit):
    return f"=>> PBS: job killed: walltime {seconds} exceeded limit {limit}"


def _stanza(native_id, attributes):
    lines = (f"    {name} = {value}\n" for name, value in attributes.items())
    return f"Job Id: {native_id}\n{''.join(lines)}\n"


def _together(answers):
    statuses, outputs, errors = zip(_DONE, *answers, strict=True)
    return max(statuses), "".join(outputs), "".join(errors)


class Batch:
    def __init__(self, spool):
        self.spool = spool

    def qsub(self, *arguments):
        pairs, scripts = getopt.getopt(arguments, self.qsub_options)
        options = dict(pairs)
        resources = dict(value.split("=", 1) for name, value in pairs if name == "-l")
        if (queue := options.get("-q", self.queue)) not in (self.queue, "stopped"):
            return self.unknown_queue
        array = options.get(self.array_option)
        indices, throttle = read_array(array) if array else ((), 0)
        copied = ("HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
        variables = {f"PBS_O_{name}": os.environ[name] for name in copied if name in os.environ}
        variables |= {"PBS_O_WORKDIR": str(Path.cwd()), "PBS_QUEUE": queue}
        variables["TZ"] = "UTC"  # from pbs_environment

        def own(number, index):
            ours = variables | {"PBS_JOBID": f"{key_of(number, index)}.head"}
            output = str(Path(options.get("-o", os.devnull)).absolute())
            if index is not None:
                ours |= self.member_variables(number, index)
                output = self.member_output(output, index)
            return {"environment": ours, "output": output}

        limit = int(resources.get("walltime", 0))
        number = self.spool.submit(
            own,
            indices=indices,
            throttle=throttle,
            umask=self.umask(dict(value.split("=", 1) for name, value in pairs if name == "-W")),
            last_words={"time_limit": overrun(limit + 1, limit)},
            held="-h" in options,
            script=next(iter(scripts), os.devnull),
            name=options.get("-N", "STDIN"),
            queue=queue,
            deferred="-a" in options or queue == "stopped",
            wall_time=limit,
            memory=0,
        )
        return 0, f"{number}{'[]' if indices else ''}.head\n", ""

    def _jobs(self):
        return {f"{key}.head": job for key, job in self.spool.jobs().items()}

    def qselect(self, *_):
        ids = dict.fromkeys(map(self.selected_id, self.spool.jobs().values()))
        return 0, "".join(f"{native_id}\n" for native_id in ids), ""

    def qstat(self, *arguments):
        options, ids = getopt.getopt(arguments, self.qstat_options)
        if ("-B", "") in options:
            return 0, f"Server: head\n    default_queue = {self.queue}\n\n", ""
        if ("-Q", "") in options:
            return 0, f"Queue: {self.queue}\n    enabled = True\n    started = True\n\n", ""
        jobs, expanded = self._jobs(), ("-t", "") in options
        arrays = {}
        for job in jobs.values():
            if job.index is not None:
                arrays.setdefault(f"{job.number}[].head", []).append(job)

        def describe(native_id):
            if native_id in arrays:
                members = arrays[native_id]
                own = self.array_stanza(members)
                return (
                    0,
                    own + "".join(self.stanza(job, members) for job in members if expanded),
                    "",
                )
            if job := jobs.get(native_id):
                return 0, self.stanza(job, arrays.get(f"{job.number}[].head", [])), ""
            return 153, "", f"{self.unknown_to_qstat} {native_id}\n"

        plain = (native_id for native_id, job in jobs.items() if job.index is None)
        return _together(map(describe, ids or [*plain, *arrays]))

    def _for_each(self, command, ids, act):
        """`act` returns a refusal, if there is one."""
        jobs = self._jobs()

        def answer(native_id):
            if native_id not in jobs:
                return 153, "", f"{command}: {self.unknown} {native_id}\n"
            if jobs[native_id].state == "done":
                return self.finished(command, native_id)
            return act(jobs[native_id]) or _DONE

        return _together(map(answer, ids))

    def qdel(self, *ids):
        return self._for_each("qdel", ids, lambda job: job.cancel())

    def qhold(self, *ids):
        return self._for_each("qhold", ids, lambda job: self.refusal("qhold", job) or job.hold())

    def qrls(self, *ids):
        return self._for_each("qrls", ids, lambda job: self.refusal("qrls", job) or job.release())

    def qsig(self, _, name, *ids):
        def send(job):
            if not job.started:
                error = f"qsig: Request invalid for state of job {job.key}.head\n"
                return self.wrong_state, "", error
            return {"suspend": job.suspend, "resume": job.resume}[name]()

        return self._for_each("qsig", ids, send)

    def qalter(self, *arguments):
        options, ids = getopt.getopt(arguments, "l:N:p:")

        def alter(job):
            if limit := dict(options).get("-l"):
                job.wall_time = int(limit.removeprefix("walltime="))

        return self._for_each("qalter", ids, lambda job: self.refusal("qalter", job) or alter(job))

    def attributes(self, job):
        attributes = {
            "Job_Name": job.details["name"],
            "job_state": _STATES.get(job.state, self.ended),
            "queue": job.details["queue"],
        }
        if job.wall_time:
            attributes["Resource_List.walltime"] = _clock(job.wall_time)
        if job.started:
            attributes |= {"exec_host": "node01/0", "resources_used.walltime": _clock(job.seconds)}
        if job.ending and job.started:
            attributes[self.status] = self.statuses[job.ending]
        if job.ending in self.substates:
            attributes["substate"] = self.substates[job.ending]
        return attributes


class Pbs(Batch):
    queue, ended, status = "workq", "F", "Exit_status"
    qsub_options, qstat_options = "fha:A:j:J:l:N:o:p:q:r:S:W:", "xftBQ"
    array_option = "-J"
    statuses = {
        "succeeded": 0,
        "exit_nonzero": 3,
        "signal": 137,
        "cancelled": 271,
        "time_limit": -29,
    }
    substates = {
        "succeeded": 92,
        "exit_nonzero": 93,
        "signal": 93,
        "cancelled": 91,
        "time_limit": 93,
    }
    unknown_queue = 170, "", "qsub: Unknown queue\n"
    unknown_to_qstat, unknown = "qstat: Unknown Job Id", "Unknown Job Id"
    wrong_state = 168

    def unreachable(self, command):
        error = f"Connection refused\n{command}: cannot connect to server head (errno=15010)\n"
        return 255 if command == "qstat" else 162, "", error

    def finished(self, command, native_id):
        return 35, "", f"{command}: Job has finished {native_id if command == 'qdel' else ''}\n"

    def refusal(self, command, job):
        return job.index is not None and (156, "", f"{command}: Invalid request {job.key}.head\n")

    def qsub(self, *arguments):
        options = dict(getopt.getopt(arguments, self.qsub_options)[0])
        ends = re.fullmatch(r"(\d+)-(\d+)(:\d+)?(%\d+)?", options.get("-J", "1-2"))
        if not ends or int(ends[1]) >= int(ends[2]):
            return 2, "", "qsub: illegal -J value\n"
        if "-J" in options and options.get("-r") == "n":
            return 2, "", "qsub:  cannot submit non-rerunable Array Job\n"
        return super().qsub(*arguments)

    def umask(self, attributes):
        return int(attributes.get("umask", "77"), 8)

    def member_variables(self, number, index):
        return {"PBS_ARRAY_INDEX": index, "PBS_ARRAY_ID": f"{number}[].head"}

    def member_output(self, path, index):
        return path.replace("^array_index^", str(index))

    def selected_id(self, job):
        return f"{job.number}{'' if job.index is None else '[]'}.head"

    def array_attributes(self, members):
        first = members[0]
        state = "B" if any(job.started for job in members) else _STATES.get(first.state, "Q")
        return {
            "Job_Name": first.details["name"],
            "job_state": "F" if all(job.state == "done" for job in members) else state,
            "queue": first.details["queue"],
            "Hold_Types": "u" if first.state == "held" else "n",
        }

    def array_stanza(self, members):
        return _stanza(f"{members[0].number}[].head", self.array_attributes(members))

    def stanza(self, job, members):
        attributes = self.attributes(job)
        if job.index is not None:
            array = self.array_attributes(members)
            if job.started:
                attributes["array_index"] = job.index
            else:  # it has no record of its own
                attributes = array | {"job_state": "Q"}
            if job.state == "done":
                attributes["job_state"] = "F" if array["job_state"] == "F" else "X"
        return _stanza(f"{job.key}.head", attributes)

    def pbsnodes(self, *_):
        return 0, "node01\n     state = free\n     resources_available.ncpus = 16\n\n", ""


class Torque(Batch):
    queue, ended, status = "batch", "C", "exit_status"
    qsub_options, qstat_options = "ha:A:j:l:N:o:p:q:r:S:t:W:", "ftBQ"
    array_option = "-t"
    statuses = {
        "succeeded": 0,
        "exit_nonzero": 3,
        "signal": 137,
        "cancelled": 271,
        "time_limit": -11,
    }
    substates = {}
    unknown_queue = 172, "", "qsub: submit error (Unknown queue MSG=requested queue not found)\n"
    unknown_to_qstat, unknown = "qstat: Unknown Job Id Error", "nonexistent job id:"
    wrong_state = 170

    def unreachable(self, command):
        return 111, "", f"{command}: cannot connect to server head (errno=111) Connection refused\n"

    def finished(self, command, native_id):
        error = "Request invalid for state of job MSG=invalid state for job - COMPLETE"
        return 170, "", f"{command}: {error} {native_id}\n"

    def refusal(self, command, job):
        return None

    def qsub(self, *arguments):
        if ":" in dict(getopt.getopt(arguments, self.qsub_options)[0]).get("-t", ""):
            return 235, "", "qsub: submit error (Bad Job Array Request)\n"
        return super().qsub(*arguments)

    def umask(self, attributes):
        return 0o077

    def member_variables(self, number, index):
        return {"PBS_ARRAYID": index}

    def member_output(self, path, index):
        return f"{path}-{index}"

    def selected_id(self, job):
        return f"{job.key}.head"

    def array_stanza(self, members):
        return ""

    def stanza(self, job, members):
        attributes = self.attributes(job)
        if job.index is not None:
            attributes["Job_Name"] += f"-{job.index}"
        if job.state == "held":
            attributes["Hold_Types"] = "u"
        elif job.state == "queued" and job.details["throttle"]:
            attributes |= {"job_state": "H", "Hold_Types": ""}
        return _stanza(f"{job.key}.head", attributes)

    def pbsnodes(self, *_):
        return 0, "node01\n     state = free\n     np = 16\n\n", ""
