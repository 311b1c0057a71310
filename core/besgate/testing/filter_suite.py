"""What every JSDL filter must do. It needs no scheduler."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import pytest

from besgate.config import Config
from besgate.hookspecs import Target, Translation
from besgate.model import Job, Node, Resources, UnsupportedFeature
from besgate.testing import report
from besgate.testing.readings import undeclared_reads


class JsdlFilterSuite:
    """Subclass this under a name that begins with `Test`, and fill in its attributes.

    The cases ask all the installed filters together, as the service does.
    """

    driver: str
    """The driver that the filter is for."""
    job: Job
    """A job with a requirement that the filter honours."""
    options: Mapping[str, str]
    """Native options that the filter makes of `job`."""
    refused: Job | None = None
    """A job that the filter refuses, if it refuses any."""
    settings: Mapping[str, Any] = {}
    """The backend's table."""
    plugins: Mapping[str, Mapping[str, Any]] = {}
    """The `[plugins.NAME]` tables, by name."""
    nodes: Sequence[Node] = ()
    """The backend's nodes, if a filter looks at them."""

    @pytest.fixture(autouse=True)
    def _reported(self, request: pytest.FixtureRequest) -> None:
        suite = f"{type(self).__name__} ({self.driver})"
        request.node.user_properties.append((report.PROPERTY, suite))

    def _translate(self, job: Job, driver: str) -> Translation:
        config = Config(backends={self.driver: self.settings}, plugins=self.plugins)
        settings = config.open_backend(self.driver).settings
        target = Target(name=driver, driver=driver, settings=settings, nodes=lambda: self.nodes)
        return config.open_hooks().translate(job, target)

    def test_the_job_gets_its_options(self) -> None:
        options = self._translate(self.job, self.driver).options
        assert {name: options.get(name) for name in self.options} == self.options

    def test_each_requirement_is_honoured(self) -> None:
        honoured = self._translate(self.job, self.driver).honoured
        assert self.job.resources.requested() - honoured == set()
        assert honoured - {*attrs.fields_dict(Resources), "native"} == set()

    def test_it_reads_only_what_it_has_declared(self) -> None:
        with undeclared_reads() as found:
            for job in filter(None, (self.job, self.refused)):
                with contextlib.suppress(UnsupportedFeature):
                    self._translate(job, self.driver)
        assert found == set()

    def test_another_driver_is_left_alone(self) -> None:
        # Native options for the wrong driver are refused before any filter sees them.
        options = self._translate(self.job.changed(native={}), "another").options
        assert options.keys() & self.options.keys() == set()

    def test_a_refusal_names_the_fields_at_fault(self) -> None:
        if self.refused is None:
            pytest.skip("the filter refuses no job")
        with pytest.raises(UnsupportedFeature) as refusal:
            self._translate(self.refused, self.driver)
        assert refusal.value.names
        assert set(refusal.value.names) <= {*attrs.fields_dict(Resources), *attrs.fields_dict(Job)}
