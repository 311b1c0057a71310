"""JSDL to `Job` and back."""

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from besgate import Job, Limits, Resources
from besgate.jsdl import read_description, write_job, xml
from besgate.model import FileSystem, InvalidRequest, Substitution, Surroundings, TooLarge, codec
from besgate.model.surroundings import LIMITS, MAX_VARIABLES_BYTES, pack_variables
from besgate.service.submit import sweeps
from support import ROOT
from support.soap import jsdl, official_schema


def read(program="", resources=""):
    document = jsdl(program, resources).replace(
        "<jsdl:Resources>", '<jsdl:Resources xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl">'
    )
    reading = read_description(document.encode())
    assert reading.refusal is None
    return reading.job


def between(low, high, low_attributes="", high_attributes=""):
    lower = f"<LowerBound {low_attributes}>{low}</LowerBound>"
    return f"<Range>{lower}<UpperBound {high_attributes}>{high}</UpperBound></Range>"


EXCLUSIVE = 'exclusiveBound="true"'


@pytest.mark.parametrize(
    ("content", "cpus_disk_memory_cpu_time"),
    [
        ("<Exact> 4.000000 </Exact>", (4, 4, 4, 4)),
        ("<Exact>8</Exact><Exact>4e0</Exact>", (4, 4, 8, 8)),
        ("<Exact epsilon='0.3'>3.8</Exact>", (4, 4, 4, 4)),
        ("<LowerBoundedRange>2.5</LowerBoundedRange>", (3, 3, 3, None)),
        (f"<LowerBoundedRange {EXCLUSIVE}>2</LowerBoundedRange>", (3, 3, 3, None)),
        ("<UpperBoundedRange>8</UpperBoundedRange>", (1, 8, 8, 8)),
        (f"<UpperBoundedRange {EXCLUSIVE}>8</UpperBoundedRange>", (1, 7, 7, 7)),
        (between(0, 4), (1, 4, 4, 4)),
        (between(2, 6, EXCLUSIVE, EXCLUSIVE), (3, 3, 5, 5)),
        (between(2, "INF"), (2, 2, 2, None)),
        (between(9, 3) + "<Exact>5</Exact>", (5, 5, 5, 5)),
        # The parts are a union, so this is every number.
        (
            "<UpperBoundedRange>8</UpperBoundedRange><LowerBoundedRange>2</LowerBoundedRange>",
            (1, 2, 8, 8),
        ),
        ("<LowerBoundedRange>0</LowerBoundedRange>", (None, None, None, None)),
    ],
)
def test_range_values(content, cpus_disk_memory_cpu_time):
    names = ("TotalCPUCount", "TotalDiskSpace", "TotalPhysicalMemory", "IndividualCPUTime")
    job = read(resources="".join(f"<{name}>{content}</{name}>" for name in names))
    wanted = job.resources
    assert (
        wanted.cpus,
        wanted.disk,
        wanted.memory,
        job.limits.cpu_time,
    ) == cpus_disk_memory_cpu_time


def test_a_memory_limit_is_never_raised_in_silence():
    need = (
        "<jsdl:IndividualPhysicalMemory><jsdl:Exact>5</jsdl:Exact></jsdl:IndividualPhysicalMemory>"
    )
    assert read("<posix:MemoryLimit>9</posix:MemoryLimit>", need).resources.memory_per_node == 9
    document = jsdl("<posix:MemoryLimit>2</posix:MemoryLimit>", need)
    assert read_description(document.encode()).refusal.names == ("MemoryLimit",)


def test_no_job_is_accepted_whose_document_could_not_be_read_back():
    with pytest.raises(TooLarge, match="entries"):
        Job("true", annotations=[""] * 300_000)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "4",
        *(f"<Exact>{n}</Exact>" for n in ("2.5", "0", "-1", "NaN", "INF", "1e300", "four")),
        between(5, 2),
        "<Range/>",
        "<About>4</About>",
    ],
)
def test_a_range_that_holds_no_count_is_refused_with_its_line(content):
    with pytest.raises(InvalidRequest, match="on line 6"):
        read(resources=f"<TotalCPUCount>{content}</TotalCPUCount>")


def test_posix_limits():
    names = "WallTime Memory FileSize CoreDump DataSegment LockedMemory OpenDescriptors StackSize CPUTime ProcessCount VirtualMemory"  # noqa: E501
    job = read(
        "".join(f"<posix:{n}Limit>{i}</posix:{n}Limit>" for i, n in enumerate(names.split(), 1))
    )
    assert job.resources == Resources(wall_time=1, memory_per_node=2)
    assert attrs.astuple(job.limits) == tuple(range(3, 12))


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("<posix:Executable>/bin/false</posix:Executable>", "Executable on line 4 is given twice"),
        ("<posix:Environment>x</posix:Environment>", "needs a name"),
        ("<posix:Environment name='A=B'>x</posix:Environment>", "not a variable's name"),
        (
            "<posix:Environment name='A'>1</posix:Environment><posix:Environment name='A'/>",
            "second value",
        ),
        ("<posix:Argument>a<b/>c</posix:Argument>", "where text belongs"),
        ("stray words", "text where only elements belong"),
        ("<posix:WallTimeLimit>1:00</posix:WallTimeLimit>", "needs a number"),
        ("<posix:WorkingDirectory>../out</posix:WorkingDirectory>", "stay inside"),
    ],
)
def test_malformed_content(program, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(program)


def test_a_mount_point_cannot_be_in_a_file_system():
    mount_point = "<MountPoint filesystemName='HOME'>/a</MountPoint>"
    with pytest.raises(InvalidRequest, match="MountPoint on line 6 cannot have a filesystemName"):
        read(resources=f"<FileSystem name='TMP'>{mount_point}</FileSystem>")


def test_comments_and_cdata_do_not_cut_an_argument_short():
    job = read("<posix:Argument> a<!-- note -->b<![CDATA[<c>]]>&#13;</posix:Argument>")
    assert job.arguments == (" ab<c>\r",)


@pytest.mark.parametrize("text", ["\0", "\x1b", "\ud800", "\uffff"], ids=ascii)
def test_a_character_that_xml_cannot_carry_is_refused(text):
    with pytest.raises(InvalidRequest, match="arguments holds U"):
        Job("echo", [text])


@pytest.mark.parametrize(
    "arguments", [["x"] * 50_001, ["x" * 2**17], ["x" * 100_000] * 11], ids=len
)
def test_a_command_that_no_system_would_start_is_refused(arguments):
    with pytest.raises(TooLarge, match="the limit is"):
        Job("echo", arguments)


text = st.text(st.characters(exclude_categories=["Cs", "Cc", "Cn"]) | st.sampled_from("\t\r\n "))
filled, name = (
    text.filter(bool),
    st.from_regex(r"[A-Za-z_][\w.-]{0,8}", fullmatch=True, alphabet="aZ_9.-"),
)
number = st.none() | st.integers(1, 2**53)


def fields(strategy, *names):
    return dict.fromkeys(names, strategy)


jobs = st.builds(
    Job,
    executable=filled,
    **fields(st.lists(text, max_size=3), "arguments", "annotations", "setup"),
    **fields(st.none() | filled, "name", "description", "stdin", "stdout", "stderr"),
    **fields(st.dictionaries(name, text, max_size=3), "labels", "environment"),
    **fields(st.none() | name, "application", "application_version", "backend", "user", "group"),
    **fields(
        st.booleans(), "clean_environment", "rerunnable", "append_output", "ignore_directives"
    ),
    **fields(number, "warning_time", "max_concurrent"),
    warning_signal=st.sampled_from([None, "USR2"]),
    secret_environment=st.dictionaries(name, text, max_size=2),
    default_environment=st.dictionaries(name, text, max_size=2),
    working_directory=st.none() | text.map("/".__add__),
    native=st.dictionaries(name, st.dictionaries(name, text, min_size=1, max_size=2), max_size=2),
    limits=st.just(Limits()) | st.builds(Limits, **fields(number, *attrs.fields_dict(Limits))),
    resources=st.builds(
        Resources,
        **fields(st.none() | name, "queue", "project", "qos", "constraint", "gpu_type"),
        **fields(number, "wall_time", "nodes", "tasks", "cpus_per_node", "cpus_per_task"),
        **fields(number, "memory", "memory_per_node", "disk", "disk_per_node"),
        gpus_per_node=st.integers(1, 8),
        hosts=st.lists(name, max_size=2),
        exclusive=st.booleans(),
        operating_system=st.sampled_from([None, "LINUX"]),
        operating_system_version=st.none() | name,
        architecture=st.sampled_from([None, "x86_64", "arm"]),
    )
    | st.builds(Resources, cpus=number, memory_per_cpu=number, tasks_per_node=number),
) | st.builds(
    Job,
    script=filled
    | st.binary().map(lambda b: "#" + b.replace(b"\0", b"").decode(errors="surrogateescape")),
    script_name=filled,
    submit_directory=text.map("/".__add__),
    stdout=st.just("out-${native_id}"),
    patterns=st.just(["stdout"]),
    surroundings=st.none()
    | st.builds(
        Surroundings,
        account=name,
        variables=st.dictionaries(name, st.text()).map(pack_variables),
        limits=st.dictionaries(st.sampled_from(LIMITS), st.integers(-1, 2**63 - 1)),
        umask=st.none() | st.integers(0, 0o777),
        **fields(st.none() | name, "group", "host"),
        script_path=st.none() | filled,
        **fields(st.booleans(), "all_variables", "login"),
        exported=st.lists(name, max_size=2),
    ),
)
OWN_SCHEMA = etree.XMLSchema(etree.parse(ROOT / "schemas/besgate-jsdl.xsd"))


@given(jobs, st.booleans())
def test_every_job_is_valid_jsdl_and_json_and_reads_back_the_same(job, posix):
    document = etree.tostring(write_job(job, posix=posix))
    official_schema().assertValid(etree.fromstring(document))
    for own in etree.fromstring(document).iterfind(".//{*}Application/{urn:besgate:jsdl:1}*"):
        OWN_SCHEMA.assertValid(own)
    assert read_description(document).job == job
    assert (
        codec.load(codec.dump(job), Job) == codec.load(codec.dump(job, defaults=False), Job) == job
    )


@given(
    st.lists(
        st.builds(
            Substitution,
            file=st.sampled_from(["in.txt", " a/b "]),
            tokens=st.dictionaries(filled, text, min_size=1, max_size=3),
            file_system=st.sampled_from([None, "SCRATCH"]),
        ),
        min_size=1,
        max_size=2,
    ),
    st.dictionaries(st.sampled_from("ab"), st.just("1..9:2") | st.lists(text, min_size=1)),
)
def test_substitutions_and_parameters_are_valid_jsdl_and_read_back_the_same(substitutions, sweep):
    scratch = FileSystem("SCRATCH", kind="temporary", unique_id="run", mount_point="/scratch")
    job = Job("true", substitutions=substitutions, sweep=sweep, file_systems=[scratch])
    document = etree.tostring(write_job(job))
    official_schema().assertValid(root := etree.fromstring(document))
    for own in root.iterfind("{*}JobDescription/{urn:besgate:jsdl:1}*"):
        OWN_SCHEMA.assertValid(own)
    assert read_description(document).job == job


SECRET = pack_variables({"PASSWORD": "hunter2"})
ACCOUNT, VARIABLES = "<Account>ann</Account>", f"<Variables>{SECRET}</Variables>"


def surrounded(content):
    element = f'<Surroundings xmlns="urn:besgate:jsdl:1">{content}</Surroundings>'
    return jsdl().replace("<jsdl:Application>", f"<jsdl:Application>{element}")


def test_variables_may_be_in_lines_as_base64_prints_them():
    document = surrounded(f"<Variables>{SECRET[:8]}\n{SECRET[8:]}\n</Variables>{ACCOUNT}")
    surroundings = read_description(document.encode()).job.surroundings
    assert surroundings.environment == {"PASSWORD": "hunter2"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VARIABLES, "needs an Account"),
        (f"{ACCOUNT}{SECRET}", "text where only elements belong"),
        (f"{ACCOUNT}{VARIABLES * 2}", "Variables on line 3 is given twice"),
        (f"{ACCOUNT}<Variables>PASSWORD=hunter2</Variables>", "variables must be base64"),
        (f"{ACCOUNT}<Variables>{SECRET}é</Variables>", "variables must be base64"),
        (f"{ACCOUNT}<Variable>{SECRET}</Variable>", "does not belong in Surroundings"),
        (f"{ACCOUNT}{VARIABLES}<Umask>777</Umask>", "umask must be"),
        (f"{ACCOUNT}{VARIABLES}<Limit name='heap'>1</Limit>", "'heap', which is none of"),
        (ACCOUNT + "<Limit name='as'>1</Limit>" * 2, "'as' a second value"),
    ],
)
def test_a_fault_in_surroundings_is_named_without_the_variables(content, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        read_description(surrounded(content).encode())
    assert [each for each in (SECRET[:8], "hunter2") if each in str(refusal.value)] == []


def test_too_many_variables_are_too_large():
    document = surrounded(f"{ACCOUNT}<Variables>{'AAAA' * MAX_VARIABLES_BYTES}</Variables>")
    with pytest.raises(TooLarge, match="the environment has"):
        read_description(document.encode())


def test_a_sweep_with_surroundings_is_not_to_be_kept_as_it_was_sent():
    sweep = """<Sweep xmlns="http://schemas.ogf.org/jsdl/2009/03/sweep"><Assignment>
        <DocumentNode><Match>//*[@name='N']</Match></DocumentNode><LoopInteger start="1" end="2"/>
        </Assignment></Sweep></jsdl:JobDefinition>"""

    def shows_secret(document):
        document = document.replace("</posix:Executable>", "</posix:Executable>" + variable)
        swept = document.replace("</jsdl:JobDefinition>", sweep)
        return sweeps.shows_secret(xml.parse(swept.encode()))

    variable = "<posix:Environment name='N'/>"
    assert [shows_secret(each) for each in (jsdl(), surrounded(ACCOUNT))] == [False, True]
