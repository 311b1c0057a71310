"""The site's launchers, and which of them starts a parallel job."""

import re
from collections.abc import Iterator, Sequence

from attrs import frozen
from lxml import etree

from besgate.hookspecs import Element, add_element
from besgate.model import Job, UnsupportedFeature
from besgate_launch import words
from besgate_launch.elements import OWN_NAMESPACE
from besgate_launch.spmd import ELEMENTS, NAMESPACE, Spmd, for_launcher, short_name, uri

_COUNTS = ("processes", "cpus_per_process", "threads_per_process")
_BES_EXTENSION = "{http://schemas.ggf.org/bes/2006/08/bes-factory}BESExtension"


@frozen(kw_only=True)
class ParallelLauncher:
    variations: tuple[str, ...]
    """URIs. A short name stands for `http://www.ogf.org/jsdl/2007/02/jsdl-spmd/NAME`."""
    command: tuple[str, ...]
    """Its words can have `{processes}`, `{cpus_per_process}` and `{threads_per_process}`."""
    per_host: tuple[str, ...] = ()
    """Follows `command` if the job has `processes_per_host`. Can also have that, and `{nodes}`."""
    backends: tuple[str, ...] = ()
    """The backends that it is for. By default, all."""

    def __attrs_post_init__(self) -> None:
        if not self.variations:
            raise ValueError("variations is empty")
        for variation in self.variations:
            if not re.fullmatch(r"\w[\w.+~:/?#=&@-]*", variation, re.ASCII):
                raise ValueError(f"the variation {variation!r} is neither a name nor a URI")
        words.check_command(self.command, *_COUNTS)
        words.check_placeholders("per_host", self.per_host, *_COUNTS, "processes_per_host", "nodes")

    def command_for(self, job: Job, spmd: Spmd) -> tuple[str, ...]:
        if (job.executable or "").startswith("-"):
            message = "the launcher would take it for an option; write its path"
            raise UnsupportedFeature(message, ["executable"])
        if ":" in job.arguments:
            message = "the launcher would take a lone ':' for the start of another program"
            raise UnsupportedFeature(message, ["arguments"])
        command = (*self.command, *(self.per_host if spmd.processes_per_host else ()))
        return words.filled(command, **for_launcher(job, spmd))


def choose(launchers: Sequence[ParallelLauncher], variation: str, backend: str) -> ParallelLauncher:
    offered: dict[str, ParallelLauncher] = {}
    for launcher in launchers:
        for name in launcher.variations if backend in (launcher.backends or [backend]) else ():
            offered.setdefault(short_name(name), launcher)
    if variation not in offered:
        raise UnsupportedFeature(
            f"backend {backend!r} has no launcher for the variation {variation!r:.200}; "
            f"it offers {', '.join(offered) or 'none'}",
            [ELEMENTS["variation"]],
        )
    return offered[variation]


def advertise(launchers: Sequence[ParallelLauncher]) -> Iterator[Element]:
    if not launchers:
        return
    extension = etree.Element(_BES_EXTENSION)
    extension.text = NAMESPACE
    yield extension
    listing = etree.Element(f"{{{OWN_NAMESPACE}}}Launchers", nsmap={"launch": OWN_NAMESPACE})
    for launcher in launchers:
        entry = add_element(listing, f"{{{OWN_NAMESPACE}}}Launcher")
        for variation in launcher.variations:
            add_element(entry, f"{{{OWN_NAMESPACE}}}Variation", uri(variation))
        for backend in launcher.backends:
            add_element(entry, f"{{{OWN_NAMESPACE}}}Backend", backend)
    yield listing
