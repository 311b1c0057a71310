"""The tasks that work on a user's files, and need no backend. See `tasks`."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from besgate.backend import BackendError
from besgate.jobdir import confinement, inputs, leftovers, roots, shell
from besgate.jobdir.attempt_files import Home, check_not_squatted, remove_home, wall_up
from besgate.jobdir.confinement import bounded
from besgate.jobdir.paths import group_of
from besgate.model import Directory, FileInfo, FileList
from besgate.worker import files
from besgate.worker.files import Place, Upload, Version, in_words
from besgate.worker.staging.orders import OnStaged, Rules, StagingOrder
from besgate.worker.staging.stage_out import tidy

log = logging.getLogger(__name__)


class FileTasks:
    def __init__(self, site_mode: bool, staged: OnStaged) -> None:
        self._site_mode, self._staged = site_mode, staged

    # For the front.

    def stream_size(
        self, home: Path, bounds: tuple[Path, ...] | None, path: Path, has_run: bool
    ) -> int:
        return _read_stream(home, bounded(path, bounds), 0, 0, has_run)[1]

    def read_stream(
        self, home: Path, bounds: tuple[Path, ...] | None, path: Path, offset: int, limit: int
    ) -> bytes:
        return _read_stream(home, bounded(path, bounds), offset, limit, has_run=True)[0]

    def list_files(self, place: Place, linked: tuple[Path, ...], after: str) -> FileList:
        with in_words("list", place):
            return files.listing(place, linked, after)

    def describe_file(self, place: Place) -> Version:
        with in_words("read", place):
            return files.describe(place)

    def read_file(self, place: Place, version: Version, offset: int, limit: int) -> bytes:
        with in_words("read", place):
            return files.read(place, version, offset, limit)

    def write_upload(self, upload: Upload, offset: int, piece: bytes) -> None:
        with in_words("write", upload.place):
            files.write(upload, offset, piece, self._site_mode)

    def commit_upload(self, upload: Upload) -> FileInfo:
        with in_words("write", upload.place):
            file = files.commit(upload)
            if home := upload.place.home:
                leftovers.note_copies(home, upload.place.path)
            return file

    def discard_upload(self, upload: Upload) -> None:
        with in_words("remove", upload.place):
            confinement.beside(upload.place.path, upload.token).unlink(missing_ok=True)

    def list_directory(self, place: Place) -> Directory:
        with in_words("list", place):
            return files.read_directory(place)

    def make_directory(self, place: Place) -> None:
        with in_words("make", place):
            files.make(place)

    def remove_file(self, place: Place, recursive: bool) -> None:
        with in_words("remove", place):
            files.remove(place, recursive)

    # For the engine, once a job has ended.

    def tidy(self, order: StagingOrder, ran: bool) -> None:
        with contextlib.suppress(OSError):
            tidy(order, ran=ran)
            inputs.remove_shared(order.home, order.working_directory)

    def remove_variables(self, homes: tuple[Path, ...]) -> None:
        for home in homes:
            try:
                for file in (shell.FILE, shell.SECRETS):
                    (home / file).unlink(missing_ok=True)
                for copy in home.glob(f"members/*/{shell.SECRETS}"):  # for nodes to be sent
                    copy.unlink(missing_ok=True)
            except NotADirectoryError:
                pass
            except OSError as error:
                raise BackendError(f"cannot remove a job's variables: {error}") from None

    def remove_homes(
        self, homes: Mapping[str, bool], left: tuple[str, ...] = ()
    ) -> Mapping[str, bool | None]:
        """Each wholly, or else but for its results. Returns whether anything of it stays, or None
        if its mount may be away. `left` has the homes in their groups that are only leftovers."""
        stays: dict[str, bool | None] = {}
        for name, wholly in homes.items():
            is_there = os.path.lexists(home := Path(name))
            try:
                if self._site_mode:
                    check_not_squatted(home)
                (leftovers.keep_results if is_there and not wholly else remove_home)(home)
                is_mounted = is_there or roots.top_of(home).with_name(roots.MARK).exists()
                stays[name] = os.path.lexists(home) if is_mounted else None
            except (OSError, RecursionError) as error:
                log.warning("%s has expired, but cannot be removed: %s", home, error)
                stays[name] = True
        for group in filter(None, set(map(group_of, homes))):
            with contextlib.suppress(OSError):
                if self._site_mode:
                    check_not_squatted(Path(group))
                leftovers.tidy_group(Path(group), {*left, *homes})
        return stays

    def measure_homes(self, homes: tuple[str, ...]) -> Mapping[str, int]:
        """Of those that are there."""
        return {h: size for h in homes if (size := leftovers.size_of(Path(h))) is not None}

    def users_of(self, homes: tuple[str, ...], used: Mapping[str, int]) -> Mapping[str, int]:
        return leftovers.users_of(homes, used)

    def wall_up(self, removed: tuple[Path, ...]) -> None:
        for directory in removed:
            try:
                wall_up(directory, self._site_mode)
            except OSError as error:
                log.warning("a late submission could make %s anew: %s", directory, error)

    # In a user's worker that does nothing else. Only it needs the plugins, which are slow to load.

    def stage_in(self, order: StagingOrder, rules: Rules) -> None:
        from besgate.worker.staging.passes import Pass

        with roots.waiting_on_failure(order.home):
            Pass(order, rules, self._staged).stage_in(self._site_mode)

    def stage_out(self, order: StagingOrder, rules: Rules) -> None:
        from besgate.worker.staging.passes import Pass

        with roots.waiting_on_failure(order.home):
            Pass(order, rules, self._staged).stage_out()


def _read_stream(
    home: Path, path: Path, offset: int, limit: int, has_run: bool
) -> tuple[bytes, int]:
    try:
        if has_run:
            roots.check_not_away(home)
        return Home(home).read_stream(path, offset, limit)
    except OSError as error:
        raise BackendError(f"cannot read {path}: {error.strerror or error}") from None
