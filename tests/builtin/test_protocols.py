"""The built-in protocols pass the kit."""

import pytest

from besgate.testing import FileServer, StagingSuite, StateModelSuite
from support import servers


class TestFile(StagingSuite):
    has_permissions = True

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        return FileServer((folder := tmp_path_factory.mktemp("files")).as_uri(), folder)


class TestHttp(StagingSuite):
    scheme = "http"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with servers.nginx(tmp_path_factory.mktemp("nginx"), cls.scheme) as server:
            yield server


class TestHttps(TestHttp):
    scheme = "https"


class TestFileStagingModel(StateModelSuite):
    name = "gfd135"
