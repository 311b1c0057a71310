"""What every term that selects jobs must do, in SOAP, REST and the CLI alike."""

import contextlib
import http.client
import json
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

import pytest
from lxml import etree

from besgate.fronts.soap.names import ADVANCED_FILTER, BES, BESGATE, SOAP11
from besgate.jsdl.xml import Element, add
from besgate.model import InvalidRequest, Job
from besgate.testing import report
from besgate.testing.service import BESGATE as COMMAND
from besgate.testing.service import ServiceProcess


class JobTermSuite:
    """Subclass this under a name that begins with `Test`, and fill in its attributes."""

    name: str
    """The term's `name`."""
    value: str
    """A value that selects `matching`, and not `other`."""
    bad_value: str
    """A value that the term refuses."""
    matching: Job
    """A job that `value` selects once it has ended on the local backend."""
    other: Job
    """A job that `value` does not select."""
    tables: Mapping[str, Mapping[str, Any]] = {}
    """More of the service's configuration, such as `plugins.NAME`."""

    def element(self, parent: Element, value: str) -> None:
        """Add the term's element. Override this if it is more than text."""
        add(parent, f"{{{ADVANCED_FILTER[0].uri}}}{self.name}", value)

    @pytest.fixture(scope="class")
    @classmethod
    def besgate_service(
        cls, tmp_path_factory: pytest.TempPathFactory
    ) -> Iterator[tuple[ServiceProcess, int]]:
        tables = {"backends.local": {}, **cls.tables}
        with contextlib.closing(ServiceProcess(tmp_path_factory.mktemp("kit"), tables)) as service:
            service.start().run(cls.other)
            yield service, service.run(cls.matching).id

    @pytest.fixture
    def rig(
        self, request: pytest.FixtureRequest, besgate_service: tuple[ServiceProcess, int]
    ) -> tuple[ServiceProcess, int]:
        suite = f"{type(self).__name__} ({self.name})"
        request.node.user_properties.append((report.PROPERTY, suite))
        return besgate_service

    def _soap(self, service: ServiceProcess, value: str) -> Element:
        envelope = etree.Element(SOAP11.Envelope)
        operation = add(add(envelope, SOAP11.Body), BES.GetFactoryAttributesDocument)
        self.element(add(operation, ADVANCED_FILTER[0].AdvancedFilter), value)
        headers = {"Authorization": f"Bearer {service.token}"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", service.port)) as link:
            link.request("POST", "/bes", etree.tostring(envelope), headers)
            return etree.fromstring(link.getresponse().read())

    def test_soap(self, rig: tuple[ServiceProcess, int]) -> None:
        service, selected = rig
        reply = self._soap(service, self.value)
        assert [found.text for found in reply.iter(BESGATE.Id)] == [str(selected)]

    def test_rest(self, rig: tuple[ServiceProcess, int]) -> None:
        service, selected = rig
        assert [job.id for job in service.client.jobs({self.name: self.value})] == [selected]

    def test_command_line(self, rig: tuple[ServiceProcess, int]) -> None:
        service, selected = rig
        variables = {"BESGATE_URL": service.url, "BESGATE_TOKEN": service.token}
        command = [*COMMAND, "list", "--json", "--where", f"{self.name}={self.value}"]
        listed = subprocess.check_output(command, env=service.environment | variables)
        assert [job["id"] for job in json.loads(listed)] == [selected]

    def test_a_bad_value_names_the_term(self, rig: tuple[ServiceProcess, int]) -> None:
        service, _ = rig
        with pytest.raises(InvalidRequest, match=self.name):
            list(service.client.jobs({self.name: self.bad_value}))
        reply = self._soap(service, self.bad_value)
        assert [named.text for named in reply.iter(BES.InvalidElement)] == [self.name]
