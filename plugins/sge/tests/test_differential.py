"""A job does what it would under `qsub`, but for what docs/differences.md lists."""

import contextlib
import grp
import re
import shlex
import shutil
import sys

import psutil
import pytest

from besgate import Job, Resources
from support import eventually, lines, sge
from support.clusters import QUICK_POLLS
from support.differential import PLAIN, UNUSUAL, Comparison, replaced
from support.site import ANN, directory, finish, home, run_as, running

pytestmark = [pytest.mark.sge, pytest.mark.site]

USAGE = r"ru_.*|cpu|mem|iow?|maxvmem|.*_time|usage .*|scheduling info"

VERIFIER = """#!/bin/bash
while read -r word name value; do
    case $word in
        START) said=; echo STARTED ;;
        PARAM) [ "$name $value" != "A long" ] || said=yes ;;
        BEGIN) [ -z "$said" ] || echo LOG WARNING time limit cut; echo RESULT STATE ACCEPT ;;
        QUIT) exit ;;
    esac
done
"""

EVERYTHING = """#!/bin/bash
#$ -cwd -pe smp 2 -l h_rt=300,h_vmem=4096M DIRECTIVES
PROBE
probe job "qstat=qstat -j $JOB_ID" "\\$0=echo $0" "arguments=echo $# $*" \\
    "is executable=test -x $0 && echo yes" "script=cat $JOB_SCRIPT" \\
    "by name=qstat -j $JOB_NAME | sed -n 's/^job_number: *//p'"
PATH=/usr/lib/gridengine:$PATH qrsh -inherit -cwd -V localhost bash ./step.sh >step.out
qsub -sync y -cwd -V -j y -o child.out child.sh >/dev/null
echo out; echo err >&2; echo made >made
exit 3
"""


class GridEngine(Comparison):
    # Debian's /usr/bin/qsub is a script of dash, which drops the variables with odd names.
    command = shutil.which("/usr/lib/gridengine/qsub") or "qsub"
    scheduler = "Grid Engine"

    def native_id(self, printed):
        return re.search(r"Your job\S* (\d+)", printed)[1]

    def state(self, native_id):
        return " ".join(re.findall(rf"(?m)^ *{native_id} +(?:\S+ +){{3}}(\S+)", self.listing))

    @property
    def listing(self):
        return self.cluster.run("qstat", "-u", "*")

    def is_stopped(self, native_id):
        """`qstat` says so before the job has had its time of notice."""
        spool = self.cluster.directory / f"execd/localhost/active_jobs/{native_id}.1"
        return psutil.Process(int((spool / "job_pid").read_text())).status() == "stopped"

    def is_over(self, native_id):
        """`qstat` alone leaves out a job that is on its way back to the queue."""
        return not self.cluster.run("sh", "-c", f"qstat -j {native_id} | grep -a ^job_number; :")

    def afterwards(self, native_id):
        runs = re.split(r"(?m)^=+\n", self.cluster.run("qacct", "-j", native_id))[1:]
        records = [dict(re.findall(r"(?m)^(\w+) +(.*\S)", run)) for run in runs]
        records.sort(key=lambda record: record["taskid"])
        return {
            f"qacct {name}": " | ".join(record[name] for record in records)
            for name in records[0]
            if not re.fullmatch(USAGE, name)
        }

    def within_a_job(self, shell):
        options = "-N", "outer", "-t", "4", "-pe", "smp", "3", "-j", "y", "-o", "/dev/null"
        return ["qsub", "-sync", "y", "-v", "BESGATE_URL", *options, str(shell)]

    def general(self, facts, native_id):
        for name in [name for name in facts if name.endswith(": qstat")]:
            pairs = re.findall(r"(?m)^(\w[^:]*): +(.*)", facts.pop(name))
            facts |= {f"{name} {key}": text for key, text in pairs if not re.fullmatch(USAGE, key)}
        ids = "|".join(str(int(native_id) + n) for n in range(4))
        facts = replaced(
            facts,
            {
                rf"(?<![0-9]){native_id}(?![0-9])": "ID",
                rf"(?<![0-9])(?:{ids})(?![0-9])": "LATER_ID",
                r"(pipe|socket):\[\d+\]": r"\1",
            },
        )
        for name, text in list(facts.items()):
            if name.endswith(": Groups"):  # Grid Engine knows a job's processes by one
                facts[name] = re.sub(r"\d{8}", "ITS_OWN", text)
            elif name.endswith("qacct category"):
                wish = r"-soft -l arch=\*\|bg\w+"
                facts[name] = " ".join(re.sub(f"NONE|{wish}", "", text).split())
                facts["afterwards: qacct soft request"] = str(re.findall(wish, text))
            elif name.endswith(("$QRSH_PORT", "$QRSH_PID_FILE")):
                facts[name] = "own"
        return facts

    @property
    def notices(self):
        return (self.root / "besgate.out").read_text()


def reconfigured(cluster, command, file, **settings):
    text = cluster.run("env", "SGE_SINGLE_LINE=1", "qconf", *command)
    for name, value in settings.items():
        text = re.sub(rf"(?m)^{name} .*", f"{name} {value}", text)
    (path := cluster.directory / "setup" / file).write_text(text)
    return path


@pytest.fixture(scope="module")
def cluster():
    directory()
    # Ids of six digits are like no other number in a job's facts.
    with sge.cluster(first_id=700000) as cluster:
        (verifier := cluster.directory / "verifier").write_text(VERIFIER)
        verifier.chmod(0o755)
        (epilog := cluster.directory / "epilog").write_text("#!/bin/sh\necho from the epilog\n")
        epilog.chmod(0o755)
        cluster.run("qconf", "-mattr", "queue", "notify", "3", "all.q")
        # It takes only the jobs that ask for it.
        complexes = cluster.directory / "setup/forced"
        complexes.write_text(cluster.run("qconf", "-sc") + "posix posix BOOL == FORCED NO 0 0\n")
        cluster.run("qconf", "-Mc", complexes)
        posix = {"shell_start_mode": "posix_compliant", "complex_values": "posix=true"}
        file = reconfigured(cluster, ["-sq", "all.q"], "q", qname="posix.q", epilog=epilog, **posix)
        cluster.run("qconf", "-Aq", file)
        yield cluster


@pytest.fixture(scope="module")
def site(cluster):
    with running({"backends.sge": QUICK_POLLS | {"environment": cluster.environment}}) as site:
        yield site


@contextlib.contextmanager
def written(file, text):
    before = file.read_text() if file.exists() else None
    file.write_text(text)
    try:
        yield
    finally:
        file.unlink() if before is None else file.write_text(before)


@pytest.fixture
def both(cluster, site):
    with (
        written(cluster.directory / "default/common/sge_request", "-q all.q\n"),
        written(home(ANN) / ".profile", "export PROFILE=read$PROFILE$GENOME\n"),
    ):
        yield GridEngine(cluster, site)


@pytest.mark.parametrize(
    ("shell", "directives", "in_a_job"),
    [(PLAIN, "", False), (UNUSUAL, "", False), (UNUSUAL, "-V", False), (PLAIN, "-V", True)],
    ids=["plain", "unusual", "unusual with -V", "in a job"],
)
def test_all_that_a_job_can_observe(both, shell, directives, in_a_job):
    files = {
        f"{who}.sh": f"#!/bin/bash\n. {both.root}/probe.sh\nprobe {who}\necho {who}\n"
        for who in ("step", "child")
    }
    options = {"in_a_job": in_a_job, "arguments": ["a", "b"], "files": files}
    facts = both.assert_alike(EVERYTHING.replace("DIRECTIVES", directives), shell, **options)
    assert {name.partition(":")[0] for name in facts} >= {"job", "step", "child", "files"}
    assert (facts["files: job.sh.oID"], facts["files: job.sh.eID"]) == ("out\n", "err\n")
    assert (facts["afterwards: qacct exit_status"], both.job.exit_code) == ("3", 3)
    assert facts["job: by name"] == "ID"
    assert (both.job.notices, both.job.usage.cpus) == ((), 2)
    if shell is UNUSUAL:
        assert facts.get("job: $GENOME") == ("hg38" if directives else None)
        assert facts["job: $SGE_O_TZ"] == "Asia/Tokyo"
        assert "hg38" not in facts["job: qstat env_list"]


def script(directives, body=""):
    """It probes a child, which has what a login shell has exported since its own start."""
    return f"""#!/bin/bash
{"#$ " * bool(directives)}{directives}
bash -c 'PROBE; probe job "qstat=qstat -j $JOB_ID"; true'
echo out; echo err >&2
{body}
"""


SHELL = "export GENOME=hg38 OTHER=x LANG=POSIX TERM=vt52 MAIL=/post"
POSIX = "-cwd -q posix.q -l posix=true"


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("-cwd -V -j y -N other -r y", {"job: $LANG": "POSIX", "files: other.oID": "out\nerr\n"}),
        (
            "-wd WORK -v GENOME,A=1 -o . -e $JOB_NAME.err -i job.sh -S /bin/bash",
            {"job: $GENOME": "hg38", "job: $OTHER": None, "job: $PROFILE": None},
        ),
        ("-cwd -o /dev/null -e old -v PATH", {"files: old": "kept\nerr\n"}),
        (
            f"{POSIX} -S /bin/bash -v GENOME",
            {"job: $PROFILE": "readhg38", "files: job.sh.oID": "out\nfrom the epilog\n"},
        ),
    ],
    ids=["all", "some", "files", "a login shell"],
)
def test_directives(both, directives, expected):
    text = script(directives.replace("WORK", str(both.work)))
    facts = both.assert_alike(text, SHELL, files={"old": "kept\n"})
    assert {name: facts.get(name) for name in expected} == expected
    assert both.job.outcome == "succeeded"


@pytest.mark.parametrize("whose", ["site", "user", "directory"])
def test_default_requests(both, whose):
    text = "-q all.q -V\n" if whose == "site" else "-v GENOME -l h_rt=77  # and no more\n"
    file = both.cluster.directory / "default/common/sge_request"
    with written(
        file if whose == "site" else home(ANN) / ".sge_request", text * (whose != "directory")
    ):
        files = {".sge_request": text * (whose == "directory")}
        facts = both.assert_alike(script("-cwd"), SHELL, files=files)
    assert (facts["job: $GENOME"], "job: $OTHER" in facts) == ("hg38", whose == "site")
    assert both.job.notices == ()


def test_a_site_that_passes_on_the_group_and_warns(both):
    cluster = both.cluster

    def configure(**settings):
        cluster.run("qconf", "-Mconf", reconfigured(cluster, ["-sconf"], "global", **settings))

    configure(execd_params="USE_QSUB_GID=true")
    try:
        eventually(
            lambda: "USE_QSUB_GID" in (cluster.directory / "execd/localhost/messages").read_text()
        )
        with (
            written(home(ANN) / ".sge_request", f"-jsv {cluster.directory}/verifier\n"),
            running(
                {"backends.sge": QUICK_POLLS | {"environment": cluster.environment}}
            ) as both.site,
        ):
            facts = both.assert_alike(script("-cwd -A long"), UNUSUAL)
    finally:
        configure(execd_params="none")
    assert facts["job: Gid"].split()[0] == str(grp.getgrnam("bg-lab").gr_gid)
    assert "time limit cut" in both.notices


def test_without_a_directory_it_starts_where_it_was_submitted_and_says_so(both):
    ours, theirs = both.run(script(""))
    assert (ours["job: directory"], theirs["job: directory"]) == (str(both.work), str(home(ANN)))
    assert ours["files: job.sh.oID"] == "out\n"
    assert "qsub would start it at home" in both.notices
    # All else is as if the script had -cwd.
    with written(home(ANN) / ".sge_request", "-cwd\n"):
        GridEngine(both.cluster, both.site).assert_alike(script(""))


def test_another_interpreter_than_qsubs_comes_with_a_notice(both):
    ours, theirs = both.run(f"#!/bin/bash\n#$ {POSIX} -j y\necho ${{BASH_VERSION:+bash}}\n")
    assert (ours["files: job.sh.oID"][:4], theirs["files: job.sh.oID"][:1]) == ("bash", "\n")
    assert "qsub would use /bin/sh" in both.notices


def test_what_the_profile_keeps_from_a_script_comes_with_a_notice(both):
    with written(home(ANN) / ".profile", "DATA=/data\nUNUSED=1\nexport A=2 SEEN\nSEEN=3\n"):
        ours, theirs = both.run(f"#!/bin/bash\n#$ {POSIX} -S /bin/bash -v A=1\necho $DATA$A$SEEN\n")
    assert [facts["files: job.sh.oID"].split()[0] for facts in (ours, theirs)] == ["13", "/data23"]
    assert re.findall(r"\$\w+", both.notices) == ["$DATA", "$A"]


def test_a_step_without_the_jobs_variables_comes_with_a_notice(both):
    text = "#!/bin/sh\n#$ -cwd -pe smp 2 -v GENOME\nqrsh -inherit localhost printenv GENOME\n"
    ours, theirs = both.run(text, SHELL)
    assert (ours["files: job.sh.oID"], theirs["files: job.sh.oID"]) == ("", "hg38\n")
    assert "only with its own -V" in both.notices


def test_a_profile_that_becomes_another_shell_breaks_nothing(both):
    with written(home(ANN) / ".profile", "export PROFILE=read$PROFILE; exec /bin/dash\n"):
        ours, _ = both.run(f"#!/bin/bash\n#$ {POSIX} -S /bin/bash\necho $PROFILE\n")
    assert ours["files: job.sh.oID"].startswith("read\n")


def test_a_job_from_elsewhere_reads_the_profile_once_in_any_queue(both):
    posix = Resources(queue="posix.q", constraint="posix")
    command = Job("sh", ["-c", "echo $PROFILE $SHELL"], resources=posix)
    with written(home(ANN) / ".profile", "export PROFILE=read$PROFILE; exec /bin/dash\n"):
        job, output = finish(both.site.of(ANN), command)
    assert (job.outcome, output) == ("succeeded", "read /bin/bash\n")


def test_a_default_request_that_has_no_effect_comes_with_a_notice(both):
    with written(file := home(ANN) / ".sge_request", "-j y -r n\n"):
        ours, theirs = both.run(script("-cwd"))
    assert (ours["files: job.sh.oID"], theirs["files: job.sh.oID"]) == ("out\n", "out\nerr\n")
    assert f" -j in {file} has no effect" in both.notices


def test_a_command_gets_all_of_the_shell(both):
    probe = "echo $GENOME $LANG $(umask) $(ulimit -n) $(id -gn) $PROFILE"
    probe += "; qstat -j $JOB_ID | grep -c hg38"
    run = shlex.join([sys.executable, "-m", "besgate", "run", "--", "sh", "-c", probe])
    shell = f"export GENOME=hg38 LANG=POSIX; umask 027; ulimit -S -n 333; {run}"
    url = {"BESGATE_URL": f"unix:{both.site.socket}"}
    done = run_as(ANN, "sg", "bg-lab", "-c", shell, environment=url)
    assert done.stdout == "hg38 POSIX 0027 333 bg-lab\n0\n", done.stderr


# Grid Engine signals the job's group and then each process. Any other sender is one too many.
SIGNALS = f"""#!{sys.executable}
#$ -cwd DIRECTIVES
import os, signal
awaited, last = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT, signal.SIGTERM], None
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
with open("signals", "w", buffering=1) as log:
    print("ready", file=log)
    while (came := signal.sigtimedwait(awaited, 2)) or not os.path.exists("go"):
        if came and came.si_signo in awaited and last != (last := (came.si_signo, came.si_uid)):
            print(signal.Signals(came.si_signo).name[3:], file=log)
"""


def test_signals_from_outside_are_not_repeated(both):
    def signal(native_id):
        signals = both.work / "signals"
        eventually(lambda: lines(signals))
        both.cluster.run("qmod", "-sj", native_id)
        eventually(lambda: both.is_stopped(native_id))
        both.cluster.run("qmod", "-usj", native_id)
        eventually(lambda: "CONT" in lines(signals))
        both.cluster.run("qdel", native_id)

    facts = both.assert_alike(SIGNALS.replace("DIRECTIVES", "-notify"), meanwhile=signal)
    assert facts["files: signals"].split() == ["ready", "USR1", "CONT", "USR2"]
    assert both.job.outcome == "signal"


def test_the_warning_at_a_soft_time_limit(both):
    def end(native_id):
        eventually(lambda: "USR1" in lines(both.work / "signals"))
        (both.work / "go").touch()

    facts = both.assert_alike(SIGNALS.replace("DIRECTIVES", "-l s_rt=3"), meanwhile=end)
    assert facts["files: signals"].split() == ["ready", "USR1"]
    assert both.job.outcome == "succeeded"


def test_the_next_stage_waits_for_the_jobs_name(both):
    body = """qsub -terse -cwd -o /dev/null -j y -N next -hold_jid "$JOB_NAME" -b y true >../stage
qstat -j $(cat ../stage) | sed -n 's/^jid_predecessor_list: *//p' >awaited
cat $JOB_NAME.inp"""
    facts = both.assert_alike(
        script("-cwd -N first -hold_jid earlier", body), files={"first.inp": "input\n"}
    )
    assert (facts["files: awaited"], facts["files: first.oID"]) == ("ID\n", "out\ninput\n")


def test_an_array_with_a_venv_and_steps_that_requeues_itself(both):
    text = """#!/bin/bash
#$ -cwd -t 3-11:4 -tc 2 -pe smp 2 -j y -o log-$JOB_ID-$TASK_ID
PROBE
. ../venv/bin/activate
qrsh -inherit -V localhost $(which python) -c '"import sys; print(sys.prefix)"'
echo "run $RESTARTED of $SGE_TASK_ID in $JOB_ID"
[ $SGE_TASK_ID != 7 ] || [ $RESTARTED = 1 ] || exit 99
probe $SGE_TASK_ID "tasks=qstat -j $JOB_ID | grep -e ^job-array -e ^maximum"
"""
    facts = both.assert_alike(text, f"{sys.executable} -m venv --without-pip ../venv")
    venv = both.root / "venv"
    assert facts["files: log-ID-7"] == f"{venv}\nrun 0 of 7 in ID\n{venv}\nrun 1 of 7 in ID\n"
    assert facts["3: tasks"].split()[2::2] == ["3-11:4", "concurrency:"]
    assert both.job.outcome == "succeeded"


def test_status_100_parks_a_script_until_its_owner_clears_that(both):
    def clear(native_id):
        eventually(lambda: both.state(native_id) == "Eqw")
        if hasattr(both, "job"):
            eventually(lambda: "qmod -cj" in (both.site.client.get(both.job.id).reason or ""))
        both.cluster.run("sh", "-c", f"qmod -cj {native_id} || true")  # it fails even when it works

    text = "#!/bin/sh\n#$ -cwd\necho run\n[ -e ran ] || { touch ran; exit 100; }\n"
    assert both.assert_alike(text, meanwhile=clear)["files: job.sh.oID"] == "run\nrun\n"
    assert both.job.outcome == "succeeded"


@pytest.mark.parametrize("rerun", ["y", "n"])
def test_the_owners_requeue(both, rerun):
    def requeue(native_id):
        eventually(lambda: lines(both.work / "runs"))
        said = both.cluster.run("sh", "-c", f"qmod -rj {native_id} 2>&1; :")
        assert ("not restartable" in said) == (rerun == "n")
        eventually(lambda: rerun == "n" or lines(both.work / "runs")[1:])
        (both.work / "go").touch()

    body = "echo $RESTARTED >>runs; until [ -e go ]; do sleep 0.1; done"
    text = f"#!/bin/sh\n#$ -cwd -r {rerun}\n{body}\n"
    facts = both.assert_alike(text, meanwhile=requeue)
    assert (facts["files: runs"], both.job.outcome) == (
        {"y": "0\n1\n", "n": "0\n"}[rerun],
        "succeeded",
    )
