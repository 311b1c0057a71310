"""Parallel jobs: their documents, their counts, and a real MPI program."""

import contextlib
import subprocess

import pytest
from lxml import etree

from besgate import Change, Job, Limits, Resources
from besgate.jsdl import read_description, write_job
from besgate.model import InvalidRequest, UnsupportedFeature
from besgate_launch.spmd import NAMESPACE, Spmd, SpmdExtension, for_launcher, with_counts
from support.fixtures import SLURM
from support.samples import path_of
from support.service import Service
from support.soap import XMLNS, official_schema

SPMD = SpmdExtension()
MPI = "http://www.ogf.org/jsdl/2007/02/jsdl-spmd/MPI"
VARIATION = f"<SPMDVariation>{MPI}</SPMDVariation>"
# Only rank 0 prints, so each line has come to it by MPI.
ROLL_CALL = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : "-"; }

int main(int argc, char **argv) {
    char own[64], all[16][64];
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    snprintf(own, 64, "%d %s %s", rank, variable("SLURMD_NODENAME"), variable("OMP_NUM_THREADS"));
    MPI_Gather(own, 64, MPI_CHAR, all, 64, MPI_CHAR, 0, MPI_COMM_WORLD);
    for (int i = 0; rank == 0 && i < size; i++) puts(all[i]);
    return MPI_Finalize();
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory, installed):
    path = tmp_path_factory.mktemp("mpi") / "roll-call"
    command = [installed("mpicc"), "-x", "c", "-", "-o", path]
    subprocess.run(command, input=ROLL_CALL, text=True, check=True)
    return str(path)


def document(children, executable="true"):
    return f"""<jsdl:JobDefinition {XMLNS}><jsdl:JobDescription><jsdl:Application>
      <SPMDApplication xmlns="{NAMESPACE}">
        <posix:Executable>{executable}</posix:Executable>{children}
      </SPMDApplication></jsdl:Application></jsdl:JobDescription></jsdl:JobDefinition>"""


def read(content):
    reading = read_description(content, extensions=[SPMD])
    assert not reading.refusal
    return reading.job


def parallel(executable="true", arguments=(), counts=None, **fields):
    extensions = {"spmd": {"variation": "MPI", **(counts or {})}}
    return Job(executable, arguments, extensions=extensions, clean_environment=True, **fields)


def check_written(job):
    written = write_job(job, posix=True, extensions=[SPMD])
    official_schema().assertValid(written.find(f".//{SPMD.program}"))
    official_schema().assertValid(written)
    assert read(etree.tostring(written)) == job


@pytest.mark.parametrize(
    ("number", "variation", "tasks", "nodes", "cpus_per_node", "threads"),
    [
        (7, "OpenMPI", 8, 2, 4, "4"),
        (8, "OpenMPI", 4, 1, 4, "2"),
        (24, "http://www.ogf/org/jsdl/2007/02/jsdl-spmd/MPICH2", 4, 4, 1, None),
    ],
)
def test_other_products_documents(number, variation, tasks, nodes, cpus_per_node, threads):
    job = read(path_of(number).read_bytes())
    job = with_counts(job, spmd := SPMD.value(job))
    assert spmd.variation == variation
    assert job.resources == Resources(tasks=tasks, nodes=nodes, cpus_per_node=cpus_per_node)
    assert job.environment.get("OMP_NUM_THREADS") == threads
    check_written(job)


def test_limits_and_a_group_are_written_validly():
    check_written(parallel(limits=Limits(open_files=64), user="ann", group="staff"))


@pytest.mark.parametrize(
    ("children", "problem"),
    [
        ("", "needs an SPMDVariation"),
        (VARIATION * 2, "given twice"),
        (f"<NumberOfProcesses>0</NumberOfProcesses>{VARIATION}", "above 0"),
        (f"<ProcessesPerHost/>{VARIATION}", "above 0"),
        (f"<NumberOfProcesses actualtotalcpucount='1'>2</NumberOfProcesses>{VARIATION}", "both"),
        (f"<NumberOfProcesses actualtotalcpucount='yes'/>{VARIATION}", "true or false"),
    ],
)
def test_wrong_documents(children, problem):
    with pytest.raises(InvalidRequest, match=f"on line .* {problem}"):
        read(document(children).encode())


@pytest.mark.parametrize(
    ("counts", "asked", "expected"),
    [  # processes, CPUs for each, threads for each, processes on a host, nodes
        ({}, {}, (1, 1, 1, 1, None)),
        ({}, {"nodes": 2, "cpus_per_node": 3}, (6, 1, 1, 3, 2)),
        ({"threads_per_process": 2}, {"cpus": 8}, (4, 2, 2, 4, None)),
        ({"processes": 5, "processes_per_host": 2}, {}, (5, 1, 1, 2, 3)),
        ({"processes": 2, "processes_per_host": 4}, {}, (2, 1, 1, 2, 1)),
        ({"processes_per_host": 1}, {"nodes": 2, "cpus": 8}, (2, 4, 1, 1, 2)),
        ({"processes_from_cpus": True, "processes_per_host": 4}, {"cpus": 8}, (8, 1, 1, 4, 2)),
        (
            {"threads_from_cpus": True, "processes_per_host": 1},
            {"nodes": 2, "cpus_per_node": 8},
            (2, 8, 8, 1, 2),
        ),
    ],
)
def test_counts(counts, asked, expected):
    spmd = Spmd(variation="MPI", **counts)
    job = with_counts(Job("true", resources=Resources(**asked)), spmd)
    assert with_counts(job, spmd) == job
    assert tuple(for_launcher(job, spmd).values()) == expected


@pytest.mark.parametrize(
    ("counts", "fields", "name"),
    [
        ({"processes": 2}, {"resources": Resources(tasks=3)}, "tasks"),
        ({"processes": 4, "processes_per_host": 2}, {"resources": Resources(nodes=1)}, "nodes"),
        ({"processes_per_host": 2}, {"resources": Resources(cpus_per_node=1)}, "cpus_per_node"),
        ({"threads_per_process": 2}, {"resources": Resources(cpus_per_task=1)}, "cpus_per_task"),
        ({"processes_from_cpus": True}, {"resources": Resources(cpus=4, tasks=2)}, "tasks"),
        ({"threads_from_cpus": True, "processes": 2}, {}, "ThreadsPerProcess"),
        ({"threads_per_process": 2}, {"environment": {"OMP_NUM_THREADS": "3"}}, "environment"),
        ({}, {"arguments": ["a", ":", "b"]}, "arguments"),
        ({}, {"executable": "-help"}, "executable"),
    ],
)
def test_refusals(service, counts, fields, name):
    with pytest.raises(UnsupportedFeature) as refusal:
        service.client.submit(parallel(counts=counts, **fields))
    assert name in refusal.value.names


def test_the_variations_are_advertised_and_others_refused(soap, own_schema):
    attributes = soap.attributes()
    assert NAMESPACE in attributes.texts("//bes:BESExtension")
    (launchers,) = attributes.root.iter("{urn:besgate:launch:1}Launchers")
    own_schema.assertValid(launchers)
    assert list(launchers.itertext()) == [MPI, f"{MPI}CH2"]
    reply = soap.create(document("<SPMDVariation>PVM</SPMDVariation>"))
    assert reply.texts("//bes:Feature") == ["SPMDVariation"]
    assert "'PVM'; it offers MPI, MPICH2" in reply.message


def test_mpi_by_every_way(service, soap, output, program):
    counts = {"processes": 2, "threads_per_process": 3}
    elements = "<NumberOfProcesses>2</NumberOfProcesses><ThreadsPerProcess>3</ThreadsPerProcess>"
    body = {"executable": program, "extensions": {"spmd": {"variation": MPI, **counts}}}
    flags = [f"-xspmd.{key}={value}" for key, value in body["extensions"]["spmd"].items()]
    ids = [
        soap.create(document(elements + VARIATION, program)).job_id,
        service.http("POST", "/api/v1/jobs", json=body).json()["id"],
        service.client.submit(parallel(program, counts=counts)).id,
        int(service.cli("submit", *flags, "--", program).stdout),
    ]
    assert [output(job_id) for job_id in ids] == ["0 - 3\n1 - 3\n"] * 4
    assert soap.documents(*ids).texts("//*[local-name() = 'SPMDVariation']") == [MPI] * 4


def test_the_launcher_follows_a_change_of_resources(service, output, program):
    client, change = service.client, Change(resources=Resources(tasks=3))
    fixed = client.submit(parallel(program, counts={"processes": 2}, hold=True))
    with pytest.raises(UnsupportedFeature, match="makes tasks 2"):
        client.modify(fixed.id, change)
    free = client.submit(parallel(program, resources=Resources(tasks=2), hold=True))
    client.modify(free.id, change)
    client.release(free.id)
    assert output(free.id) == "0 - -\n1 - -\n2 - -\n"


@pytest.mark.slurm
def test_mpi_across_two_slurm_nodes(tmp_path, cluster, documented, output, program):
    tables = {"backends.slurm": SLURM, "plugins.launch": documented}
    counts = {"processes": 4, "processes_per_host": 2, "threads_per_process": 2}
    with contextlib.closing(Service(tmp_path, tables, cluster.environment)) as service:
        client = service.start().client
        job_id = client.submit(parallel(program, counts=counts)).id
        assert output(job_id, client) == "0 n1 2\n1 n1 2\n2 n2 2\n3 n2 2\n"
