"""Application templates: JSDL files that fill in the jobs that name them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from attrs import field, frozen
from lxml import etree

from besgate.builtin.templates.catalogue import Catalogue, Check
from besgate.builtin.templates.precedence import apply_template
from besgate.hookspecs import Element, RestCall, RestOperation, Site, add_element, hookimpl
from besgate.model import ConfigError, Job, Template, UnsupportedFeature

_JSDL = "http://schemas.ggf.org/jsdl/2005/11/jsdl"


@frozen(kw_only=True)
class Settings:
    directory: Path | None = None
    """Every `.jsdl` and `.xml` file in it is a template."""
    defaults: Mapping[str, str] = field(factory=dict)
    """By application, the version for jobs that name none. Otherwise they get the highest."""
    only: bool = False
    """Whether to refuse every job that uses no template."""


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
    def besgate_admit(self, job: Job) -> Job | None:
        template = self._catalogue.match(job.application, job.application_version)
        if self._settings.only and not (template and template.has_program):
            usable = (t for t in self._catalogue.listing if t.name == job.application or t.default)
            names = ", ".join(f"{t.name} {t.version or ''}".strip() for t in usable) or "none"
            message = f"this site runs only its templates' programs, which are {names}"
            raise UnsupportedFeature(message, ["application"])
        if self._settings.only and job.setup:
            raise UnsupportedFeature("this site runs only its templates' programs", ["setup"])
        return template and apply_template(template, job)

    @hookimpl
    def besgate_confines(self) -> str | None:
        return "this site runs only its templates' programs" if self._settings.only else None

    @hookimpl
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
