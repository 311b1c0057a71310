"""How `#SBATCH` lines are read. `test_scripts` holds that against the real `sbatch`."""

import pytest

from besgate import Job, Resources
from besgate.model import BesgateError, Surroundings, UnsupportedFeature
from besgate.model.surroundings import pack_variables
from support.dialects import arguments, read, script
from support.service import isolated_environment, run_cli

GIB = 2**30


def sbatch(*lines, on="slurm", **fields):
    text = "#!/bin/sh\n" + "".join(f"#SBATCH {line}\n" for line in lines) + "true\n"
    return read(Job(script=text, **fields), on)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("-t 30", {"wall_time": 1800}),
        ("--time=1:30", {"wall_time": 90}),
        ("--time 1:30:00", {"wall_time": 5400}),
        ("-t2-12", {"wall_time": 60 * 3600}),
        ("--time=1-0:5   # a comment", {"wall_time": 86700}),
        ("--mem=4000", {"memory_per_node": 4000 * 2**20}),
        ("--mem-per-cpu=2gb", {"memory_per_cpu": 2 * GIB}),
        ("-N 2-2 --tasks-per-node 3 -c2", {"nodes": 2, "tasks_per_node": 3, "cpus_per_task": 2}),
        ("--part=a,b -A 'my grant'", {"queue": "a,b", "project": "my grant"}),
        ('-C "[a|b]&c" -q high', {"constraint": "[a|b]&c", "qos": "high"}),
        ("--gres=gpu", {"gpus_per_node": 1}),
        ("--gres=gpu:2080ti:4", {"gpus_per_node": 4, "gpu_type": "2080ti"}),
        ("--gpus-per-node=2", {"gpus_per_node": 2}),
        ("-L a:2,b@db", {"licences": {"a": 2, "b@db": 1}}),
        ("--nice --exclusive", {"priority": -100, "exclusive": True}),
        ("--parsable --quiet -n 2", {"tasks": 2}),
        ("-n 1 -n 4", {"tasks": 4}),
        ("-A x --account= -C '' --mail-user=", {}),
    ],
    ids=str,
)
def test_resources(line, wanted):
    job = sbatch(line).job
    assert (job.resources, job.native) == (Resources(**wanted), {})


@pytest.mark.parametrize(
    ("line", "native"),
    [
        ("--mail-type END --mail-u=a@b.c", {"mail-type": "END", "mail-user": "a@b.c"}),
        ("-N 2-4 --mem=0 -t 0", {"nodes": "2-4", "mem": "0", "time": "0"}),
        ("--gres=gpu:1,fpga:1 --exclusive=user", {"gres": "gpu:1,fpga:1", "exclusive": "user"}),
        (
            "-sk -wn1 --signal=USR1@90",
            {"oversubscribe": "", "no-kill": "", "nodelist": "n1", "signal": "USR1@90"},
        ),
        ("--mail-type=BEGIN --mail-type=END", {"mail-type": "BEGIN,END"}),
        ("--option-of-a-newer-slurm=1", {"option-of-a-newer-slurm": "1"}),
    ],
    ids=str,
)
def test_what_has_no_field_is_a_native_option(line, native):
    job = sbatch(line).job
    assert (job.resources, job.native) == (Resources(), {"slurm": native})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--time=soon", "not a time"),
        ("--mem = 4G", "not a size"),
        ("--cpus=4", "could be --cpus-per-gpu or --cpus-per-task"),
        ("-p", "--partition needs a value"),
        ("--time=", "--time needs a value"),
        ("-z 1", "'-z' is not an option"),
        ("hetjob", "several jobs of one"),
        ("-J 'open", "quotation"),
        ("--array=5-1", "empty"),
        ("--array=1-999999999,3", "under 100,000"),
        ("\u2013\u2013time=5", "is not an option"),
    ],
    ids=str,
)
def test_a_wrong_directive_is_refused_with_its_line(line, cause):
    with pytest.raises(UnsupportedFeature, match=rf"line 3 \(#SBATCH.*{cause}"):
        sbatch("-n 1", line)


def test_flags_override_directives():
    given = {
        "name": "mine",
        "stdout": "100%j$",
        "environment": {"A": "flag"},
        "resources": Resources(wall_time=60, memory_per_cpu=GIB),
        "working_directory": "/flag",
    }
    job = sbatch("-J x -o %j -t 5 --mem=1G -n 2 --export=A=1,B=2 -D /else", **given).job
    assert job.resources == Resources(wall_time=60, memory_per_cpu=GIB, tasks=2)
    assert (job.name, job.stdout, job.working_directory) == ("mine", "100%j$", "/flag")
    assert (job.environment["A"], job.environment["B"]) == ("flag", "2")
    assert "stdout" not in job.patterns
    assert read(job, "slurm").job == job


def test_flags_override_what_would_be_a_native_option():
    given = Resources(wall_time=60, nodes=3, memory_per_cpu=GIB)
    job = sbatch("-t 0 -N 2-4 --mem=0", resources=given).job
    assert (job.resources, job.native) == (given, {})


def test_the_counts_that_a_flag_displaces_are_named():
    (notice,) = sbatch("-N 2 -n 8 --ntasks-per-node=4 -c 6", resources=Resources(nodes=1)).notices
    assert notice.endswith("replace its cpus_per_task, tasks, tasks_per_node")


@pytest.mark.parametrize("option", ["--nodes=1-2", "--nodelist=n1,n2", "--gpus=4"])
def test_tasks_per_node_leave_the_number_of_nodes_to_slurm(option):
    job = script("#SBATCH", option, "--ntasks-per-node=2")
    given = arguments(job, "slurm", allow_native=["*"])
    assert given == f"{option} --ntasks-per-node=2"


@pytest.mark.parametrize(
    "line",
    [
        *("--extra=x --stepmgr --oom-kill-step --resv-ports", "--oom-kill-step=0 --propagate"),
        *("--nodes=1,2", "--nodes=1-15:4", "--mem-per-cpu=0 --tmp=0", "--propagate=STACK"),
        *("--dependency=singleton", "--dependency=afterok:1,aftercorr:2", "--signal=B:USR2@30"),
        *("--container-image=img --container-writable", "--container-writable --ib --X11=all"),
        "--time=1 --signal=B:USR2@90",
        "--nodes=1 --ntasks=8 --ntasks-per-node=4",
        "--gpus-per-node=a100:2 --gres=scratch:10G",
    ],
)
def test_sbatch_gets_these_as_they_are_written(line):
    given = arguments(script("#SBATCH", line), "slurm").split()
    assert sorted(given) == sorted([*line.split(), *arguments(Job("true"), "slurm").split()])


@pytest.mark.parametrize(
    ("line", "present", "absent"),
    [
        ("--requeue=expedite", "--requeue=expedite", "--no-requeue"),
        ("--requeue=expedite --no-requeue", "requeue", "expedite"),
        ("--container-image img", "--container-image=img", " img"),
        ("--gres=gpu:2 --gres=scratch:1", "--gres=scratch:1", "gpu"),
        ("-N 4 -n 2", "--nodes=2 --ntasks=2", "4"),
        ("-t 5 --signal=USR1 --signal=B:10@30", "--signal=B:10@30", "USR1"),
    ],
)
def test_these_are_read_as_sbatch_reads_them(line, present, absent):
    given = arguments(script("#SBATCH", line), "slurm")
    assert (present in given, absent in given) == (True, False)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-W", "would block sbatch"),
        ("--wrap=date", "in place of the job script"),
        ("--test-only", "submits no job"),
        ("--uid=0", "somebody else's"),
    ],
)
def test_what_never_passes(line, cause):
    with pytest.raises(UnsupportedFeature, match=cause):
        arguments(script("#SBATCH", line), "slurm", allow_native=["*"])


def test_no_other_spelling_gets_round_the_check_of_the_cluster():
    with pytest.raises(UnsupportedFeature, match="is spelt clusters"):
        arguments(Job("true", native={"slurm": {"cluster": "other"}}), "slurm")


def shell(**variables):
    return Surroundings(account="ann", variables=pack_variables(variables))


def test_variables_are_options_between_the_directives_and_the_flags():
    variables = {"SBATCH_PARTITION": "long", "SBATCH_ACCOUNT": "a", "SBATCH_MEM_PER_NODE": "9"}
    variables |= {"SBATCH_REQUEUE": "1", "SBATCH_OVERCOMMIT": "no", "SBATCH_QOS": ""}
    fields = {"surroundings": shell(**variables), "resources": {"project": "flag"}}
    job = sbatch("-p short -q high --mem-per-cpu=1", **fields).job
    wanted = {"queue": "long", "project": "flag", "qos": "high", "memory_per_cpu": 1 << 20}
    assert (job.resources, job.rerunnable, job.native) == (Resources(**wanted), True, {})
    with pytest.raises(UnsupportedFeature, match="the variable SBATCH_TIMELIMIT"):
        sbatch("-n 1", surroundings=shell(SBATCH_TIMELIMIT="soon"))


def test_a_command_takes_the_options_that_srun_would():
    variables = shell(SLURM_PARTITION="long", SBATCH_ACCOUNT="a", SBATCH_ARRAY_INX="1-9")
    job = read(Job("true", surroundings=variables), "slurm").job
    assert (job.resources, job.sweep) == (Resources(queue="long", project="a"), {})


def test_variables_that_sbatch_would_set():
    job = sbatch("--gpus-per-node=a100:2 -a 1-3", sweep={"i": "7..8"}).job
    names = ("GPUS_PER_NODE", "ARRAY_TASK_MIN", "ARRAY_TASK_ID")
    assert [job.environment[f"SLURM_{n}"] for n in names] == ["a100:2", "7", "${i}"]


@pytest.mark.parametrize(
    ("line", "fields", "notice"),
    [
        ("-d afterok:7", {}, "Slurm's ids"),
        ("--hold", {}, "until `besgate release`"),
        ("-n 1", {"body": "kill -- -$$"}, "does not lead its process group"),
        ("-o $HOME/log", {}, "$HOME stays as it is"),
        ("-a 1-2", {"sweep": {"i": "1..2", "j": "1..2"}}, "no single index"),
        ("--export=ALL", {}, "a clean environment"),
        ("--export=EDITOR", {}, "`-e EDITOR`"),
        ("--export=ALL,A", {"default_environment": {"A": "1"}}, ""),
    ],
    ids=str,
)
def test_what_will_differ_from_sbatch_gets_a_notice(line, fields, notice):
    notices = read(script("#SBATCH", line, **fields), "slurm").notices
    assert [notice in each for each in notices] == [True] * bool(notice)


def test_a_mistyped_prefix_is_not_taken_for_a_comment():
    assert read(Job(script="#SBATCH\xa0-n 2\n"), "slurm").job.resources.tasks == 2
    with pytest.raises(UnsupportedFeature, match="line 1"):
        read(Job(script="#SBATCH: -n 2\n"), "slurm")


def test_directories():
    assert sbatch("-o ~/log").job.stdout == "${HOME}/log"
    assert sbatch("-n 1").job.stdout is None
    job = sbatch("-D runs", submit_directory="/data").job
    assert (job.working_directory, job.stdout) == ("/data/runs", "slurm-${SLURM_JOB_ID}.out")
    assert job.environment["SLURM_SUBMIT_DIR"] == "/data"
    assert sbatch("-D runs").job.relative_to == {"working_directory": "HOME"}


def test_lines_that_sbatch_takes_for_comments_are_pointed_out():
    text = "#!/bin/sh\n##SBATCH -n 9\n#SBATCH -n 2\n #SBATCH -n 3\n#PBS -l x\ntrue\n#SBATCH -n 4\n"
    reading = read(Job(script=text), "slurm")
    assert reading.job.resources == Resources(tasks=2)
    assert reading.notices == (
        "the #SBATCH lines from line 4 on are only comments, as they are indented",
        "the #PBS lines from line 5 on are only comments, as the #SBATCH lines were read instead",
        "the #SBATCH lines from line 7 on are only comments, as they follow the first command",
    )


def test_a_portable_script_runs_on_another_backend(service, tmp_path):
    text = (
        "#!/bin/sh\n#SBATCH -J far -c 2 -t 5 --array=0-4:4%1 -o %x-%2a.txt\n"
        "echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $SLURM_CPUS_PER_TASK $SLURM_JOB_ID\n"
        'echo "$SLURM_SUBMIT_DIR" >&2\n'
    )
    sweep = service.run(Job(script=text, working_directory=str(tmp_path), clean_environment=True))
    first, second = map(service.client.get, sweep.member_ids)
    assert (tmp_path / "far-00.txt").read_text() == f"0/2 2 {first.native_id}\n{tmp_path}\n"
    assert service.client.output(second.id).decode() == f"4/2 2 {second.native_id}\n{tmp_path}\n"
    assert (tmp_path / "far-04.txt").exists()


@pytest.mark.parametrize(
    ("line", "cause"), [("--mail-type=END", "'mail-type' is for slurm"), ("-p gpu", "queue")]
)
def test_one_that_is_not_portable_is_refused_by_name(service, line, cause):
    with pytest.raises(BesgateError, match=cause):
        service.client.submit(f"#!/bin/sh\n#SBATCH {line}\n".encode())


def test_check_shows_how_each_line_was_read(tmp_path):
    (file := tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -t 1:00:00 -n4\n")
    shown = run_cli("check", file, environment=isolated_environment(tmp_path)).stdout
    assert "line 2: #SBATCH -t 1:00:00 -n4  =>  wall_time = 3600, tasks = 4\n" in shown
    assert "sbatch --time=60 --ntasks=4 " in shown
    file.write_text("#!/bin/sh\n#SBATCH --mail-type=END\n")
    shown = run_cli("check", file, environment=isolated_environment(tmp_path)).stdout
    assert " --mail-type=END " in shown
    (site := tmp_path / "site.toml").write_text("[backends.slurm]\nallow_native = []\n")
    refused = run_cli("check", file, "--config", site, environment=isolated_environment(tmp_path))
    assert "native mail-type = 'END'" in refused.stdout
    assert (refused.returncode, "'mail-type' is not among" in refused.stderr) == (1, True)
