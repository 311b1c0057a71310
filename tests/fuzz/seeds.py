"""Sound inputs, for the fuzzer to start from."""

import json

from lxml import etree

from besgate import Job
from besgate.jsdl import write_job
from besgate.model import codec
from support import ROOT, shared
from support.soap import XMLNS, reference, username_token

JOBS = [
    {
        "executable": "/bin/echo",
        "arguments": ["a", "b"],
        "name": "n",
        "labels": {"k": "v"},
        "environment": {"A": "${HOME}"},
        "patterns": ["environment.A"],
        "setup": ["true"],
        "stdout": "out",
        "limits": {"cpu_time": "1m", "open_files": 9},
        "resources": {"wall_time": "1h30m", "nodes": 2, "tasks": 4, "memory_per_node": "1G"},
        "file_systems": [{"name": "SCRATCH", "unique_id": "u"}],
        "relative_to": {"arguments.1": "SCRATCH"},
        "warning_time": 60,
    },
    {
        "executable": "fit",
        "arguments": ["{i}", "{m}"],
        "sweep": {"i": "0..0.3:0.1", "m": ["a", "b"]},
        "max_concurrent": 2,
        "substitutions": [{"file": "in", "tokens": {"T": "{i}"}}],
        "staging": [{"file": "in", "source": "http://u:p@127.0.0.1:1/{m}", "creation": "append"}],
    },
    {
        "script": "#!/bin/sh\n#SBATCH -t 5\ntrue\n",
        "resources": {"hosts": ["n1"], "licences": {"l": 1}, "gpus_per_node": 1, "priority": -1},
        "native": {"slurm": {"comment": "c"}},
        "termination_time": "2099-01-01T00:00:00Z",
        "after_any": [1],
        "extensions": {"container": {"image": "/i.sif"}},
    },
]

_DIRECTIVES = {
    "slurm": (
        "#SBATCH",
        "-J n -t 1-02:03:04 --mem=4G -N 1-2 -n 4 -c 2; --array=1-9:2%3 -o %x-%A_%3a.out -e e",
        "--gres=gpu:a:2 -w n[1-2] -L l:2 --nice=5; --export=ALL,A=b --signal=B:USR1@60 -D /w",
        "--mem-per-cpu 1g --ntasks-per-node=2 --tmp=1G -d afterok:1:2 -G 2 --requeue -H -p q",
    ),
    "sge": (
        "#$",
        "-N n -l h_rt=1:2:3,h_vmem=4G,gpu=1; -pe smp 2-4 -t 1-9:2 -tc 2 -o $JOB_ID.$TASK_ID",
        "-v A=b,C -cwd -j y -S /bin/sh -q a@n1 -p -5 -hold_jid 1,2 -r y -P p -wd /w",
    ),
    "pbspro": (
        "#PBS",
        "-N n -l select=2:ncpus=4:mem=4gb:mpiprocs=2:ngpus=1+1:ncpus=1; -l walltime=1:2:3",
        "-J 1-9:2%2 -j oe -o h:/o -v A=b,C -W depend=afterok:1 -l place=scatter:excl -p 5 -r y",
    ),
    "torque": (
        "#PBS",
        "-l nodes=2:ppn=4:gpus=1+n1,pmem=1gb,walltime=90; -t 1-3,7%2 -d /w -l procs=4 -A p",
    ),
    "lsf": (
        "#BSUB",
        "-J 'n[1-9:2]%2' -n 2,4 -W 1:30 -M 4G -o %J.%I; -R 'span[ptile=2] rusage[mem=100]'",
        "-gpu num=2:gmodel=a -w 'done(1) && ended(2)' -m 'n1 n2' -env 'all,A=b' -wt 1 -wa USR1",
    ),
}

_REPLIES = {
    "slurm": [
        "7_1|FAILED|n[1-2,04]|batch|1-02:03:04|2|9|None|job|/j/bg1.in|0|/j|\n",
        "7|CANCELLED by 1|n1|batch|00:01|1|0:9|job|sbatch --input=/j/bg1.in x|\n",
        "NodeName=n1 Arch=x86_64 CPUAlloc=1 CPUTot=8 CPULoad=0.5 Gres=gpu:a:2(S:0) OS=Linux 6 "
        "RealMemory=100 AllocMem=1 State=IDLE TmpDisk=0 Partitions=a,b\n",
        "PartitionName=a AllowGroups=ALL AllowAccounts=x AllowQos=ALL Default=YES MaxNodes=2 "
        "MaxTime=1:00:00 State=UP TotalNodes=2\n",
        "ReservationName=r StartTime=2030-01-01T00:00:00 EndTime=2030-01-02T00:00:00 "
        "Nodes=n[1-2] NodeCnt=2 CoreCnt=4 Users=u State=INACTIVE\n",
        "7;west\n",
    ],
    "sge": [
        '<?xml version="1.0"?><job_info><job_list><JB_job_number>7</JB_job_number><tasks>1</tasks>'
        "<JB_name>job.bg1</JB_name><state>Eqw</state><queue_name>q@n1</queue_name></job_list>"
        "</job_info>",
        '<?xml version="1.0"?><qhost><host name="n1"><hostvalue name="num_proc">2</hostvalue>'
        '<hostvalue name="mem_total">2.5G</hostvalue><hostvalue name="load_avg">0.1</hostvalue>'
        '<queue name="q"><queuevalue name="slots">2</queuevalue></queue></host></qhost>',
        "job_number: 7\nerror reason 1: 01/01 [1:2]: error: no\nscheduling info: full\n",
        "7.1-4:1\n",
    ],
    "condor": [
        '[\n{"ClusterId": 7, "ProcId": 0, "JobStatus": 4, "BesgateTag": "bg1", "ExitCode": 0, '
        '"LastRemoteHost": "slot1@n1", "RemoteUserCpu": 1.5, "ResidentSetSize": 9}]',
        '[\n{"Machine": "n1", "State": "Claimed", "TotalCpus": 2, "Cpus": 1, "Memory": 9, '
        '"TotalMemory": 99, "TotalLoadAvg": 0.5, "OpSys": "LINUX", "Arch": "X86_64"}]',
        "7.0 - 7.0\n",
    ],
}

MAPFILE = b'# c\n"/O=x/CN=A \\"B\\" \\xc3\\xa9/Email=e" ann,ben # d\n/CN=b ben\nunix:cy cy\n'
MTOM_TYPE = 'multipart/related; boundary="b"; start="<e>"'
MTOM = (
    f"{MTOM_TYPE}\n--b\r\nContent-ID: <e>\r\n\r\n<a/>\r\n--b\r\nContent-ID: <f>\r\n"
    "Content-Transfer-Encoding: binary\r\n\r\nfile\r\n--b--\r\n"
).encode()
"""Its first line is the Content-Type."""


def json_jobs():
    return [json.dumps(job).encode() for job in JOBS]


def documents():
    plain = ({name: v for name, v in job.items() if name != "extensions"} for job in JOBS)
    own = [etree.tostring(write_job(codec.load(job, Job))) for job in plain]
    files = [*ROOT.glob("examples/**/*.jsdl"), *shared("standards/jsdl").rglob("*.jsdl")]
    return own + [file.read_bytes() for file in sorted(files)]


def scripts(driver):
    prefix, *heads = _DIRECTIVES[driver]
    lines = ("".join(f"{prefix} {line}\n" for line in head.split("; ")) for head in heads)
    return [f"#!/bin/sh\n{head}true\n".encode() for head in lines]


def replies(driver):
    if driver in _REPLIES:
        return [text.encode() for text in _REPLIES[driver]]
    files = sorted(shared(f"recordings/{driver}").glob("*.json"))
    steps = (step for file in files for step in json.loads(file.read_text()))
    return sorted({step["stdout"].encode() for step in steps if 0 < len(step["stdout"]) < 6000})


def envelopes():
    job, staging = reference(1), 'xmlns="urn:besgate:staging:1"'
    definitions = (etree.tostring(etree.fromstring(each)).decode() for each in documents()[:12])
    bodies = [
        *(
            f"<bes:CreateActivity><bes:ActivityDocument>{definition}</bes:ActivityDocument>"
            "</bes:CreateActivity>"
            for definition in definitions
        ),
        *(
            f"<bes:{name}>{job}</bes:{name}>"
            for name in ("GetActivityStatuses", "GetActivityDocuments", "TerminateActivities")
        ),
        '<bes:GetFactoryAttributesDocument><AdvancedFilter xmlns="'
        'http://schemas.ogf.org/hpcp/2007/11/af"><UserName>u</UserName><State>Pending</State>'
        "<ActivityId>1</ActivityId><ActivityIdRange>1-5</ActivityIdRange><DateTimeRange>"
        "2020-01-01T00:00:00Z/2040-01-01T00:00:00Z</DateTimeRange><CompactResources/>"
        "</AdvancedFilter></bes:GetFactoryAttributesDocument>",
        f"<own:ControlActivities><own:Action>hold</own:Action>{job}</own:ControlActivities>",
        f"<ListFiles {staging}>{job}<FileName>a</FileName></ListFiles>",
        '<Subscribe xmlns="http://docs.oasis-open.org/wsn/b-2"><ConsumerReference><wsa:Address>'
        "http://127.0.0.1:1/</wsa:Address></ConsumerReference><InitialTerminationTime>P1D"
        f"</InitialTerminationTime>{job}</Subscribe>",
    ]
    stamp = "<wsu:Timestamp><wsu:Expires>2999-01-01T00:00:00Z</wsu:Expires></wsu:Timestamp>"
    security = username_token("USER", "PASSWORD").replace("<wsse:U", f"{stamp}<wsse:U", 1)
    head = (
        '<wsa:Action soap:mustUnderstand="1">a</wsa:Action><wsa:MessageID>m</wsa:MessageID>'
        f"{security}"
    )
    return [
        f"<soap:Envelope {XMLNS}><soap:Header>{head}</soap:Header><soap:Body>{body}</soap:Body>"
        "</soap:Envelope>".encode()
        for body in bodies
    ]
