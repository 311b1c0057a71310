"""Whose jobs are confined, and what they may not ask the service to do outside."""

from collections.abc import Set
from urllib.parse import urlsplit

import attrs
from attrs import frozen

from besgate.hookspecs import Submitter
from besgate.model import Job, Trait, UnsupportedFeature
from besgate_launch import words
from besgate_launch.interactive import InteractiveExtension

_HARMLESS = set(Job.fields_with(Trait.SANDBOXED))

JUDGED = tuple(name for name in attrs.fields_dict(Job) if name not in _HARMLESS)
"""The fields that could act outside a sandbox."""


@frozen(kw_only=True)
class Sandbox:
    identities: tuple[str, ...]
    """Patterns, where `*` is any text, for a job's submitter, its owner, or their portal."""
    command: tuple[str, ...]
    """It starts with an absolute path, and must provide `/bin/sh` and `/usr/bin/env`."""
    schemes: tuple[str, ...] = ()
    """The staging schemes allowed. Uploads and downloads need none."""

    def __attrs_post_init__(self) -> None:
        if not self.identities:
            raise ValueError("identities is empty")
        # The map's `{NAME}` would match nobody here, and so leave the guests unconfined.
        if captures := sorted(words.placeholders(self.identities)):
            raise ValueError(f"identities takes `*`, and not {{{captures[0]}}}")
        words.check_command(self.command)
        if not self.command[0].startswith("/"):  # it is started in the guest's own directory
            raise ValueError("command must start with an absolute path")
        if "file" in self.schemes:
            raise ValueError("the scheme file would open all of the account's files to a guest")

    def applies_to(self, submitter: Submitter) -> bool:
        """A confined portal stays so, whoever it says that it acts for."""
        portal = submitter.identity.partition(" via ")[2]
        names = (submitter.identity, submitter.owner, portal)
        return any(words.matches(name, self.identities) for name in names)

    def command_for(self, job: Job, harmless_native: Set[str]) -> tuple[str, ...]:
        names = [
            name for name in JUDGED if name not in ("extensions", "native") and getattr(job, name)
        ]
        if any(options.keys() - harmless_native for options in job.native.values()):
            names.append("native")  # whatever the backend's `allow_native` says
        names += [
            f"extensions.{name}" for name in job.extensions if name != InteractiveExtension.name
        ]
        message = "your jobs run in a sandbox, and that would act outside it"
        uris = (uri for entry in job.staging for uri in (entry.source, entry.target) if uri)
        if schemes := sorted({urlsplit(uri).scheme for uri in uris}.difference(self.schemes)):
            names.append("staging")
            allowed = ", ".join(self.schemes) or "no scheme"
            message += f"; you may stage with {allowed}, not with {', '.join(schemes):.80}"
        if names:
            raise UnsupportedFeature(message, names)
        return words.filled(self.command)
