import gzip

import pytest

from besgate.testing import FileServer, StagingSuite


class PackedFiles(FileServer):
    def write(self, name, content):
        super().write(name, gzip.compress(content))

    def read(self, prefix):
        return {name: gzip.decompress(content) for name, content in super().read(prefix).items()}


class TestGzip(StagingSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("packed")
        return PackedFiles(f"gzip://{directory}", directory)
