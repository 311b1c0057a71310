"""A job does what it would under `sbatch`, but for what docs/differences.md lists."""

import re
import sys
from datetime import datetime, timedelta

import pytest

from support import eventually, lines, shared, slurm
from support.clusters import QUICK_POLLS
from support.differential import PLAIN, UNUSUAL, Comparison, replaced
from support.site import directory, running

pytestmark = [pytest.mark.slurm, pytest.mark.site]

SITE_FILTER = """
function slurm_job_submit(job, partitions, uid)
    if job.comment == "long" then
        job.time_limit = 1
        slurm.log_user("time limit cut to 1 minute")
    end
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"""

EVERYTHING = """#!/bin/bash
#SBATCH --nodes=2 --ntasks=2 --cpus-per-task=2 --mem=300M --time=5 --gpus-per-node=1
PROBE
self=$(scontrol show job $SLURM_JOB_ID | sed -n 's/^ *Command=//p' | cut -d' ' -f1)
probe job "scontrol=scontrol -o show job $SLURM_JOB_ID" "\\$0=echo $0" "arguments=echo $# $*" \\
    "squeue -n=squeue -h -o %i -n '$SLURM_JOB_NAME'" "is executable=test -x $0 && echo yes" \\
    "original=realpath $self; cat $(dirname $self)/beside"
srun --nodes=1 --ntasks=1 --nodelist=n2 --output=step.out bash -c 'PROBE; probe step; echo step'
sbatch --quiet --wait -t5 --output=child.out --wrap "exec bash -c 'PROBE; probe child; true'"
echo out; echo err >&2; echo made >made
exit 3
"""


class Slurm(Comparison):
    command, scheduler = "sbatch", "Slurm"

    def native_id(self, printed):
        return printed.split()[-1]

    def is_over(self, native_id):
        return not self.cluster.run("squeue", "--noheader", f"--jobs={native_id}")

    def afterwards(self, native_id):
        shown = self.cluster.run("scontrol", "--oneliner", "show", "job", native_id)
        return {"scontrol": shown.splitlines()[0]}

    def within_a_job(self, shell):
        options = "-Jouter", "-t5", "--array=4", "--mem=200M", "--ntasks-per-node=1"
        return ["sbatch", "--quiet", "--wait", "--output=/dev/null", *options, str(shell)]

    def general(self, facts, native_id):
        for name in [name for name in facts if name.endswith(": scontrol")]:
            pairs = re.findall(r"(?:^| )([A-Z][\w:/]*)=(.*?)(?= [A-Z][\w:/]*=|$)", facts.pop(name))
            facts |= {f"{name} {key}": value.strip() for key, value in pairs}
        for name in [name for name in facts if name.endswith("StdErr")]:
            if facts[name.replace("StdErr", "StdOut")] == "/dev/null":
                facts[f"{name} of /dev/null"] = facts.pop(name)
        # When a job ran, and as which process, is its own.
        own = r".*(Time|Eval|_TIME|_PID|_PORT|_PORTS|:Sid|Priority|Scheduler|SLUID)$"
        # Without cgroups, Slurm records its own kill for memory now as FAILED, now as COMPLETED.
        if "exceeded memory limit" in facts.get(f"files: slurm-{native_id}.out", ""):
            own += r"|afterwards: scontrol (ExitCode|JobState|Reason)$"
        facts = {name: "own" if re.match(own, name) else value for name, value in facts.items()}
        ids = "|".join(str(int(native_id) + n) for n in range(8))
        return replaced(
            facts,
            {
                rf"(?<![0-9]){native_id}(?![0-9])": "ID",
                rf"(?<![0-9])(?:{ids})(?![0-9])": "LATER_ID",
                r"\d{4}-\d\d-\d\dT[\d:.]+": "TIME",
                r"(pipe|socket):\[\d+\]": r"\1",
                # Slurm says this as often as it looks, until the job has died.
                r"(?s)\S+ error: [^\n]* (exceeded memory limit).*": r"\1",
            },
        )

    def hurry(self, native_id):
        """Cut short the two minutes that a requeued job waits."""
        soon = (datetime.now() + timedelta(seconds=10)).isoformat()
        for waiting in self.cluster.run("squeue", "-hr", "-tPD", "-o%i", f"-j{native_id}").split():
            if soon < self.cluster.show(waiting)["EligibleTime"] != "Unknown":
                self.cluster.run("scontrol", "update", f"JobId={waiting}", "StartTime=now+2")

    def until_over(self, native_id):
        eventually(lambda: self.hurry(native_id) or self.is_over(native_id), 120)


@pytest.fixture(scope="module")
def cluster():
    directory()
    # Ids of six digits are like no other number in a job's facts.
    settings = "FirstJobId=700000", "PropagateResourceLimitsExcept=MEMLOCK", "RequeueExit=142"
    spank = shared("clusters/spank-stand-in.c")
    with slurm.cluster(*settings, spank=spank, job_submit=SITE_FILTER) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def site(cluster):
    with running({"backends.slurm": QUICK_POLLS | {"environment": cluster.environment}}) as site:
        yield site


@pytest.fixture
def both(cluster, site):
    return Slurm(cluster, site)


@pytest.mark.parametrize(
    ("shell", "in_a_job"),
    [(PLAIN, False), (UNUSUAL, False), (PLAIN, True)],
    ids=["plain", "unusual", "in a job"],
)
def test_all_that_a_job_can_observe(both, shell, in_a_job):
    options = {"in_a_job": in_a_job, "arguments": ["a", "b"], "files": {"beside": "found"}}
    facts = both.assert_alike(EVERYTHING, shell, **options)
    assert {name.partition(":")[0] for name in facts} >= {"job", "step", "child", "files"}
    assert facts["job: original"] == f"{both.work}/job.sh\nfound"
    assert (facts["files: slurm-ID.out"], both.job.exit_code) == ("out\nerr\n", 3)
    if shell is UNUSUAL:
        assert (facts["job: $GENOME"], facts["job: Umask"]) == ("hg38", "0027")
        assert facts["step: limit Max open files"].startswith('["333"')


@pytest.mark.parametrize(
    "directives",
    [
        "",
        "--export=ALL --propagate=STACK --requeue --input=job.sh",
        "--export=ALL,GENOME,A='\"x,y\"' -J 'my job' -o out.%j -e %x.%6j.err",
        "--export=NONE --no-requeue --output=/dev/null --hint=nomultithread --nodes=1-2",
        "--export=GENOME,B=2 --open-mode=append --output=old --chdir=.. --signal=B:USR2@30",
        "--container-image=img --container-writable --dependency=singleton --comment=long",
    ],
    ids=["none", "all", "all and more", "no variables", "some", "the site's"],
)
def test_directives_and_variables_that_are_options(both, directives):
    who = "su" if re.search("export=(?!ALL )", directives) else "job"  # Slurm then logs in
    script = f"""#!/bin/bash
{"#SBATCH " * bool(directives)}{directives}
PROBE
probe {who} "scontrol=scontrol -o show job $SLURM_JOB_ID"
echo out; echo err >&2
"""
    shell = (
        "export GENOME=hg38 SBATCH_TIMELIMIT=7 SBATCH_MEM_PER_NODE=200; ulimit -S -s 9000 -n 500"
    )
    facts = both.assert_alike(script, shell)
    assert both.job.outcome == "succeeded"
    if "container" in directives:
        assert facts["job: $DEMO_SPANK_SAW"] == "img+flag"
        assert "time limit cut to 1 minute" in (both.root / "besgate.out").read_text()


def test_signals_from_outside_come_once(both):
    script = """#!/bin/bash
#SBATCH --time=5
for name in USR1 USR2 HUP INT TERM ABRT 34; do trap "echo $name >>signals" $name; done
echo ready >signals
exec 2>/dev/null
until [ -e ../go ]; do sleep 0.1; done
rm ../go
"""

    sent = "-b USR1", "-b INT", "-b ABRT", "-b 34", "-b HUP", "-f USR2", "-f TERM"

    def signal(native_id):
        eventually(lambda: lines(both.work / "signals"))
        for count, options in enumerate(sent, 2):
            whom, name = options.split()
            both.cluster.run("scancel", whom, f"--signal={name}", native_id)
            eventually(lambda count=count: len(lines(both.work / "signals")) >= count)
        (both.root / "go").touch()

    facts = both.assert_alike(script, meanwhile=signal)
    assert facts["files: signals"].split() == ["ready", *(each[3:] for each in sent)]
    assert both.job.outcome == "succeeded"


@pytest.mark.parametrize(
    ("ending", "outcome", "words"),
    [
        ("touch ready; exec sleep 300", "cancelled", "CANCELLED AT"),
        (
            "exec awk 'BEGIN { s = 1; while (length(s) < 3e8) s = s s; system(\"sleep 300\") }'",
            "out_of_memory",
            "exceeded memory limit",
        ),
    ],
    ids=["cancel", "memory"],
)
def test_the_reason_for_a_kill_is_in_the_log(both, ending, outcome, words):
    def cancel(native_id):
        if outcome == "cancelled":
            eventually((both.work / "ready").exists)
            both.cluster.run("scancel", native_id)

    facts = both.assert_alike(
        f"#!/bin/bash\n#SBATCH --mem=100M --time=5\necho began\n{ending}\n", meanwhile=cancel
    )
    assert words in facts["files: slurm-ID.out"]
    assert both.job.outcome == outcome


def test_an_array_with_a_venv_and_steps_that_requeues_itself(both):
    script = """#!/bin/bash
#SBATCH --array=0,3,7%2 --nodelist=n1 --ntasks=2 --time=5 --output=log-%A_%a
PROBE
. ../venv/bin/activate
out=result-$SLURM_ARRAY_TASK_ID
srun python -c 'import os, sys; print(os.environ["SLURM_PROCID"], sys.prefix)' | sort >>$out
echo "run ${SLURM_RESTART_COUNT:-0} of $SLURM_ARRAY_TASK_ID in $SLURM_ARRAY_JOB_ID" | tee -a $out
if [ $SLURM_ARRAY_TASK_ID = 3 ] && [ ${SLURM_RESTART_COUNT:-0} -lt 2 ]; then
    scontrol requeue ${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}
    [ "$SLURM_RESTART_COUNT" ] && exit 0 || exec sleep 300
fi
[ $SLURM_ARRAY_TASK_ID != 0 ] || [ "$SLURM_RESTART_COUNT" ] || exit 142
probe $SLURM_ARRAY_TASK_ID
"""
    shell = f"{sys.executable} -m venv --without-pip ../venv"
    facts = both.assert_alike(script, shell, meanwhile=both.until_over)
    assert facts["files: log-ID_3"] == "run 2 of 3 in ID\n"
    assert facts["files: result-3"].count(f"1 {both.root}/venv") == 3
    assert facts["afterwards: scontrol ArrayTaskThrottle"] == "2"
    assert both.job.outcome == "succeeded"
