"""Archives, in pieces of any size."""

import io
import tarfile
from itertools import chain

import pytest

from besgate.client import tar
from besgate.model import NewFile, TooLarge

FILES = {
    NewFile("empty", 1.5, False, (0o644,)): b"",
    NewFile("d/e/é", 2.25, True, (0o750, 0o700, 0o755)): b"x" * 512,
    NewFile("d/unknown", 3.0, False, ()): b"\0" * 1500,
    NewFile("d/last", 4.0, False, (0o750, 0o400)): b"",
}


def pieces(content, size):
    return [content[start : start + size] for start in range(0, len(content), size)]


@pytest.mark.parametrize("size", [1, 7, 512, 10_000])
def test_an_archive_is_the_same_however_it_is_cut(size):
    writer = tar.Writer((file, len(content)) for file, content in FILES.items())
    contents = pieces(b"".join(FILES.values()), size)
    whole = b"".join(chain(*map(writer.wrap, contents), writer.end()))
    with tarfile.open(fileobj=io.BytesIO(whole)) as theirs:
        assert [theirs.extractfile(m).read() for m in theirs if m.isfile()] == [*FILES.values()]
    reader, found = tar.Reader(), {}
    for part in (part for piece in pieces(whole, size) for part in reader.feed(piece)):
        if isinstance(part, NewFile):
            found[file := part] = b""
        else:
            found[file] += part
    reader.close()
    assert found == FILES


def test_directories_cannot_fill_the_memory():
    directory = tarfile.TarInfo("d" * 4000)
    directory.type = tarfile.DIRTYPE
    with pytest.raises(TooLarge, match="too many directories"):
        list(tar.Reader().feed(directory.tobuf() * 5000))
