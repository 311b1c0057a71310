"""Application templates: JSDL files that fill in the jobs that name them."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from attrs import field, frozen
from lxml import etree

from besgate.builtin.templates.catalogue import Catalogue, Check
from besgate.builtin.templates.precedence import apply_template, is_applied
from besgate.hookspecs import (
    Element,
    RestCall,
    RestOperation,
    Site,
    Submitter,
    add_element,
    hookimpl,
    reads,
)
from besgate.model import ConfigError, Job, Template, UnsupportedFeature

_JSDL = "http://schemas.ggf.org/jsdl/2005/11/jsdl"
# Not a negative number, nor a lone dash. Many programs read more options from an @FILE.
_OPTION = re.compile(r"@|-(?![0-9.]*([0-9][eE][-+]?[0-9]+)?\Z)")
_VARIABLES = ("environment", "secret_environment", "default_environment")
# POSIX leaves lower-case variables to applications, and a sweep's parameters become such. A
# launcher sets the number of threads, and the job is admitted again when it is modified.
_PARAMETER = re.compile(r"(?!npm_|besgate_|.*_proxy$)[a-z][a-z0-9_]*|OMP_NUM_THREADS")


@frozen(kw_only=True)
class Settings:
    directory: Path | None = None
    """Every `.jsdl` and `.xml` file in it is a template."""
    defaults: Mapping[str, str] = field(factory=dict)
    """By application, the version for jobs that name none. Otherwise they get the highest."""
    only: bool = False
    """Whether to refuse every job that uses no template."""
    allow: Mapping[str, tuple[str, ...]] = field(factory=dict)
    """By application, patterns for the options and variables that a user with no shell may give."""


@frozen
class TemplateList:
    """The site's application templates."""

    templates: tuple[Template, ...]


class Templates:
    def __init__(self, site: Site) -> None:
        self._site, self._settings = site, site.settings(Settings)
        self._catalogue = Catalogue()
        if not self._settings.directory and self._settings != Settings():
            raise ConfigError("plugins.templates needs a directory")

    @hookimpl
    def besgate_load(self, check: Check) -> None:
        if directory := self._settings.directory:
            folder = self._site.path(directory)
            self._catalogue = Catalogue.read(folder, self._settings.defaults, self._site, check)

    @hookimpl
    @reads("setup", "user", all_with=("application",))
    def besgate_admit(self, job: Job, submitter: Submitter) -> Job | None:
        template = self._catalogue.match(job.application, job.application_version)
        if self._settings.only and not (template and template.has_program):
            usable = (t for t in self._catalogue.listing if t.name == job.application or t.default)
            names = ", ".join(f"{t.name} {t.version or ''}".strip() for t in usable) or "none"
            message = f"this site runs only its templates' programs, which are {names}"
            raise UnsupportedFeature(message, ["application"])
        if self._settings.only and job.setup:
            raise UnsupportedFeature("this site runs only its templates' programs", ["setup"])
        account = (template and template.user) or job.user or submitter.account
        is_confined = self._settings.only or account in submitter.shared_accounts
        if template and template.has_program and is_confined:
            self._check_additions(template, job)
        return template and apply_template(template, job)

    def _check_additions(self, template: Job, job: Job) -> None:
        """An option or a variable can have a program read, write or run what the user chooses."""
        own = len(template.arguments) if is_applied(template, job) else 0
        added = {"arguments": list(filter(_OPTION.match, job.arguments[own:]))}
        for name in _VARIABLES if self._settings.only else ():
            variables = getattr(job, name).keys() - getattr(template, name).keys()
            added[name] = sorted(each for each in variables if not _PARAMETER.fullmatch(each))
        allowed = self._settings.allow.get(job.application or "", ())
        for name, words in added.items():
            for word in words:
                if not any(fnmatchcase(word, pattern) for pattern in allowed):
                    may = ", ".join(allowed) or "no option and no variable"
                    message = f"{word!r:.80} is not for you to set; {job.application} takes {may}"
                    raise UnsupportedFeature(message, [name])

    @hookimpl
    def besgate_confines(self) -> str | None:
        return "this site runs only its templates' programs" if self._settings.only else None

    @hookimpl
    @reads("application", "application_version")
    def besgate_limits(self, job: Job) -> str | None:
        template = self._catalogue.match(job.application, job.application_version)
        return "the job uses a template" if template else None

    @hookimpl
    def besgate_factory_attributes(self) -> Iterator[Element]:
        root = etree.Element("{urn:besgate:bes:1}ApplicationsTemplates", nsmap={"jsdl": _JSDL})
        for template in self._catalogue.listing:
            application = add_element(root, f"{{{_JSDL}}}Application")
            for name, text in (
                ("ApplicationName", template.name),
                ("ApplicationVersion", template.version),
                ("Description", template.description),
            ):
                if text:
                    add_element(application, f"{{{_JSDL}}}{name}", text)
        yield root

    @hookimpl
    def besgate_operations(self) -> Iterator[RestOperation]:
        yield RestOperation("templates", self.list_templates)

    async def list_templates(self, _: RestCall) -> TemplateList:
        """List the applications that a job can name."""
        return TemplateList(self._catalogue.listing)


@hookimpl
def besgate_configure(site: Site) -> Templates:
    return Templates(site)
