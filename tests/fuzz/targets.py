"""Each parser, as a function that raises only if it has found a fault."""

import asyncio
import contextlib
import itertools
import json
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

from lxml import etree

from besgate import Job, jsdl
from besgate.backend import BackendError, CommandOutput, open_driver
from besgate.builtin.map.grid_mapfile import GridMapfile
from besgate.config import Config
from besgate.fronts.soap import security
from besgate.fronts.soap.envelope import Envelope
from besgate.model import BesgateError, Node, Queue, codec
from besgate.process import channel
from besgate.process.login import Login
from besgate.process.pool import _DECODER
from besgate.service.submit import sweeps
from besgate.service.submit.admission import Admission
from besgate.store import Inventory
from besgate_slurm import backend as slurm
from besgate_staging.mtom import Mtom
from fuzz import seeds
from support import recordings
from support.filters import NODES, SUBMITTER

_hooks = cache(lambda: Config().open_hooks())


@cache
def _admission(driver):
    config = Config(backends={driver: {"allow_native": ["*"]}})
    return Admission(config, _hooks(), lambda _: Inventory(tuple(NODES)))


def description(content, driver="slurm"):
    """It is refused with one of our errors, or else survives being stored and given back."""
    admission, extensions, jobs = _admission(driver), _hooks().job_extensions, []
    with contextlib.suppress(BesgateError):
        request, _ = admission.rewrite(
            jsdl.read_description(content, None, extensions, _hooks().sweep)
        )
        sweeps.checked_size(request, 10_000)
        members = sweeps.members(request, admission) if request.sweep else [request]
        for member in itertools.islice(members, 3):
            jobs.append(admission.admit(member, SUBMITTER, lambda _: Login.current())[0].job)
    for job in jobs:
        stored = codec.load(json.loads(json.dumps(codec.dump(job), allow_nan=False)), Job)
        document = etree.tostring(jsdl.write_job(stored, extensions=extensions))
        again = jsdl.read_description(document, None, extensions).job
        assert (again.arguments, again.environment) == (job.arguments, job.environment)
        assert again.resources == job.resources


def envelope(content):
    with contextlib.suppress(BesgateError):
        (parsed := Envelope.parse(content, None)).check_headers()
        security.credential(parsed)
        etree.fromstring("".join(parsed.reply(str(parsed.operation.tag), [])).encode())


def mtom(content):
    """What is read does not depend on how the body is cut into pieces."""
    content_type, _, body = content.partition(b"\n")

    async def unpack(size):
        async def pieces():
            for start in range(0, len(body), size):
                yield body[start : start + size]

        with contextlib.suppress(BesgateError):
            first, parts = await Mtom().unpack(content_type.decode("latin-1"), pieces(), 1000)
            return first, [
                (p.content_id, b"".join([c async for c in p.content])) async for p in parts
            ]

    assert _runner().run(unpack(7)) == _runner().run(unpack(1 << 20))


_runner = cache(asyncio.Runner)


def mapfile(content):
    """A bad line costs only itself."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b'"/CN=first" ann\n' + content + b'\n"/CN=last" ben\n')
        accounts = GridMapfile(Path(file.name)).accounts
        assert (accounts("x509:/CN=first")[0], accounts("x509:/CN=last")[-1]) == ("ann", "ben")


def reply(driver, content):
    """Every command prints it. What is made of that must get from the worker to the engine."""
    backend, text = _backend(driver), content.decode(errors="replace")
    backend.run = lambda argv, **_: CommandOutput(argv[0], 0, text, "")
    handles = [recordings.handle("7", "bg1")]
    calls = [
        (backend.nodes, tuple[Node, ...]),
        (backend.queues, tuple[Queue, ...]),
        (backend.reservations, None),
        (backend.hides_jobs, None),
        (partial(backend.poll, handles), None),
        (partial(backend.submit_one, recordings.submission()), None),
        (lambda: backend.allowances(backend.access_rules(), "u", ["g"]), None),
    ]
    with mock.patch.object(slurm, "_separator", partial(str, "|")):
        for call, kind in calls:
            with contextlib.suppress(BackendError):
                received = _DECODER.decode(channel.encode(call()).decode())
                if kind:
                    codec.load(received, kind)


_backend = cache(lambda driver: open_driver(driver, {}))

_DIALECTS = ("slurm", "sge", "pbspro", "torque", "lsf")

TARGETS = {
    "jsdl": (description, seeds.documents),
    "json": (description, seeds.json_jobs),
    "envelope": (envelope, seeds.envelopes),
    "mtom": (mtom, lambda: [seeds.MTOM]),
    "mapfile": (mapfile, lambda: [seeds.MAPFILE]),
    **{
        f"{name}-script": (partial(description, driver=name), partial(seeds.scripts, name))
        for name in _DIALECTS
    },
    **{
        f"{name}-reply": (partial(reply, name), partial(seeds.replies, name))
        for name in (*_DIALECTS, "condor")
    },
}
"""Each with its seeds."""
