"""What is on the cluster's disks: one directory, a whole tree, or what expired jobs have left."""

from datetime import datetime

from attrs import field, frozen

from besgate.model.checks import doc, optional
from besgate.model.codec import Bytes

LEFTOVERS_PER_REQUEST = 1000


@frozen(kw_only=True)
class DirectoryEntry:
    """A name in a directory. A symbolic link is described itself, and not followed."""

    name: str
    kind: str = field(metadata=doc("file, directory, link or other."))
    size: Bytes
    modified: datetime
    mode: str = field(metadata=doc("As `ls -l` prints it, such as drwxr-x---."))
    target: str | None = optional("For a link, the path that it holds.")


@frozen
class Directory:
    """What is in one directory, sorted by name. Listing a file gives that file alone."""

    path: str = field(metadata=doc("The directory, with every symbolic link resolved."))
    entries: tuple[DirectoryEntry, ...]


@frozen(kw_only=True)
class FileInfo:
    """A regular file."""

    path: str = field(metadata=doc("Its path, which begins with the one that was asked for."))
    size: Bytes
    modified: datetime
    executable: bool
    mode: str | None = optional(
        "The permissions of each part of its path, in octal, such as 750/640."
    )


@frozen
class NewFile:
    """A file to write."""

    path: str
    modified: float | None = optional("In Unix seconds; by default, now.")
    executable: bool = False
    modes: tuple[int, ...] = optional("As in `FileInfo.mode`. With none it is private.", default=())


@frozen
class FileList:
    """The regular files at or under a path."""

    files: tuple[FileInfo, ...]
    skipped: tuple[str, ...] = optional("A message for each thing that was left out.", default=())
    next: str | None = optional("The next page's `after`, if there is one.")


@frozen(kw_only=True)
class Leftover:
    """The directory of an expired job or sweep, with what that made and did not deliver."""

    id: int = field(metadata=doc("The job's."))
    name: str | None
    owner: str
    account: str
    path: str = field(metadata=doc("It has `work/`, `stdout` and `stderr`, or `members/`."))
    size: Bytes | None = field(metadata=doc("Of its files now; null if they cannot be measured."))
    ended_at: datetime


@frozen
class LeftoverList:
    """A page of leftovers, oldest first."""

    leftovers: tuple[Leftover, ...]
    next: int | None = field(metadata=doc("The `after` of the next page; null on the last."))
