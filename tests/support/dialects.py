"""Reading a script's directives with no service."""

from functools import cache

import attrs

from besgate import Job
from besgate.backend import open_driver
from besgate.config import Config
from besgate.hookspecs import Target
from besgate.hookspecs.filters import without_written
from besgate.jsdl import Reading
from besgate.process.login import Login
from besgate.service.submit.admission import Admission
from besgate.store import Inventory
from support.filters import NODES, SUBMITTER


@cache
def _hooks():
    return Config().open_hooks()


def script(prefix, *lines, body="true", **fields):
    directives = "".join(f"{prefix} {line}\n" for line in lines)
    return Job(script=f"#!/bin/sh\n{directives}{body}\n", clean_environment=True, **fields)


def read(job, driver, **settings):
    """As a backend with that driver and those settings would have it read."""
    settings = open_driver(driver, settings).settings
    target = Target(name=driver, driver=driver, settings=settings, nodes=lambda: None)
    return _hooks().rewrite(job, target)


def arguments(job, driver, *, shared=False, from_fields=False, **settings):
    """Those of the submit command that its directives lead to, maybe on a `shared` account.
    `from_fields` has the request spelt out, as it is under a limit."""
    admission = Admission(
        Config(backends={driver: settings}), _hooks(), lambda _: Inventory(tuple(NODES))
    )
    job = admission.rewrite(Reading(job))[0].job
    login = Login.current()
    submitter = attrs.evolve(SUBMITTER, shared_accounts=frozenset([login.user] if shared else []))
    admitted, _ = admission.admit(
        without_written(job) if from_fields else job, submitter, lambda _: login
    )
    return " ".join(open_driver(driver, settings).arguments(admitted.translation.options))


def written(directory):
    """The text of each file below it, by its relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text() for path in files}
