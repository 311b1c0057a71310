"""The driver. It sorts jobs by the site's credentials, and leaves the talking to a `RemotePeer`.

A far side can forget a job that it has run, and its idempotency key with it. So a job is sent
held, and released only once that is noted here. With no note it has never run, and can be sent
again. With one, it is not sent again unless the far side shows it still held.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from besgate.backend import (
    BackendError,
    Capability,
    Deferred,
    Forwarder,
    Handle,
    Parcel,
    Rejected,
    Report,
    Unavailable,
)
from besgate.model import Action, FileInfo, FileList, Node, Outcome, Phase, Queue, Resources
from besgate_bes import attributes, notes, soap
from besgate_bes.attributes import Offer
from besgate_bes.besgate_peer import BesgatePeer
from besgate_bes.endpoint import CredentialUnusable, HttpEndpoint
from besgate_bes.peer import Arrival, RemotePeer
from besgate_bes.plain_peer import PlainPeer
from besgate_bes.settings import BesSettings

_OF_A_BESGATE = frozenset(
    {
        Capability.QUEUEING,
        Capability.LISTING,
        Capability.WALL_TIME_LIMIT,
        Capability.USAGE,
        Capability.HOLD,
        Capability.SUSPEND,
        Capability.MODIFY,
    }
)


class BesBackend(Forwarder[BesSettings]):
    settings_class = BesSettings

    def __init__(self, settings: BesSettings, wake: Callable[[], None] = lambda: None) -> None:
        super().__init__(settings, wake)
        self.capabilities = _OF_A_BESGATE if settings.besgate else frozenset({Capability.QUEUEING})
        self._own = HttpEndpoint(settings, settings.credentials[0])

    def _endpoint(self, handle: Handle) -> HttpEndpoint:
        owner = self.owner(handle)
        if (credential := self.settings.credential_of(owner)) is None:
            raise CredentialUnusable(
                f"the site no longer has a credential for {owner} at the far side"
            )
        return HttpEndpoint(self.settings, credential, owner if credential.on_behalf else None)

    def _peer(self, endpoint: HttpEndpoint) -> RemotePeer:
        return (BesgatePeer if self.settings.besgate else PlainPeer)(endpoint)

    def _besgate(self, handle: Handle) -> BesgatePeer:
        if not self.settings.besgate:
            raise Rejected(
                "the far side is a plain BES service, and gives no files; stage them out"
            )
        return BesgatePeer(self._endpoint(handle))

    def _by_credential(self, handles: Sequence[Handle]) -> list[list[Handle]]:
        groups = defaultdict(list)
        for handle in handles:
            credential = self.settings.credential_of(owner := self.owner(handle))
            groups[credential, credential and credential.on_behalf and owner].append(handle)
        return list(groups.values())

    def forward(self, parcels: Sequence[Parcel]) -> Sequence[str | BackendError | None]:
        """The parcels are all one owner's, and so go under one credential."""
        answers: list[Arrival | BackendError] = []
        peer = self._peer(self._endpoint(parcels[0].handle))
        try:
            peer.handshake()
        except (Deferred, Rejected):
            raise
        except BackendError as error:
            raise Unavailable(str(error)) from None
        for parcel in parcels:
            try:
                answers.append(peer.send(parcel))
            except Rejected as refusal:
                answers.append(refusal)
            except BackendError as error:
                answers.append(error)
                break
        return [*_released(peer, answers), *[None] * (len(parcels) - len(answers))]

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        """One credential's trouble must not keep the others' jobs from being followed."""
        reports, groups, failures = [], self._by_credential(handles), []
        for group in groups:
            try:
                reports += self._peer(self._endpoint(group[0])).reports(group)
            except (Deferred, Rejected, soap.Fault) as error:
                failures.append(error)
                reports += [_unknown(handle, error) for handle in group]
        if failures and len(failures) == len(groups):
            raise failures[0]
        listed = {report.tag for report in reports}
        unlisted = (h for h in handles if h.native_id is None and h.tag not in listed)
        return reports + [_forgotten(h) for h in unlisted if notes.released(h).exists()]

    def cancel(self, handles: Sequence[Handle]) -> Sequence[BackendError | None]:
        errors: dict[Handle, BackendError] = {}
        for group in self._by_credential(handles):
            try:
                self._peer(self._endpoint(group[0])).cancel(group)
            except BackendError as error:
                errors |= dict.fromkeys(group, error)
        return list(map(errors.get, handles))

    def control(self, action: Action, handles: Sequence[Handle]) -> None:
        for group in self._by_credential(handles):
            self._besgate(group[0]).control(action, group)

    def change(self, action: Action, handle: Handle, resources: Resources) -> None:
        self._besgate(handle).control(action, [handle], resources, harmless=())

    def forget(self, handles: Sequence[Handle]) -> None:
        if self.settings.besgate:
            self.control(Action.PURGE, handles)

    def nodes(self) -> Sequence[Node]:
        if self.settings.besgate:
            return BesgatePeer(self._own).nodes()
        return list(attributes.nodes(soap.factory_attributes(self._own, resources=True)))

    def queues(self) -> Sequence[Queue]:
        return BesgatePeer(self._own).queues() if self.settings.besgate else ()

    def advertisement(self) -> str:
        return attributes.without_lists(soap.factory_attributes(self._own))

    def is_idempotent(self, advertisement: str) -> bool:
        return Offer.read(soap.parse(advertisement.encode())).idempotent

    def output_size(self, handle: Handle, stream: str) -> int:
        return self._besgate(handle).output_size(handle, stream)

    def read_output(self, handle: Handle, stream: str, offset: int, limit: int) -> bytes:
        return self._besgate(handle).read_output(handle, stream, offset, limit)

    def list_files(self, handle: Handle, path: str) -> FileList:
        return self._besgate(handle).list_files(handle, path)

    def read_file(self, handle: Handle, file: FileInfo, offset: int, limit: int) -> bytes:
        return self._besgate(handle).read_file(handle, file, offset, limit)

    def diagnose(self) -> Iterator[str]:
        for number, credential in enumerate(self.settings.credentials, start=1):
            try:
                self._peer(HttpEndpoint(self.settings, credential)).handshake()
            except BackendError as error:
                yield f"with credential {number}: {error}"


def _released(
    peer: RemotePeer, answers: Sequence[Arrival | BackendError]
) -> list[str | BackendError]:
    held, doubt = [each for each in answers if isinstance(each, Arrival) and each.is_held], None
    try:
        for arrival in held:
            notes.write(notes.released(arrival.parcel.handle), arrival.native_id.encode())
        if held:
            peer.release(held)
    except (BackendError, OSError) as error:
        doubt = BackendError(str(error))  # of whatever kind, as some of the jobs may have started
    return [
        each if isinstance(each, BackendError) else (each.is_held and doubt) or each.native_id
        for each in answers
    ]


def _forgotten(handle: Handle) -> Report:
    return Report(
        tag=handle.tag,
        native_id=notes.released(handle).read_text(encoding="utf-8"),
        phase=Phase.DONE,
        outcome=Outcome.LOST,
        reason="the far side no longer lists the job, and may have run it",
    )


def _unknown(handle: Handle, cause: BackendError) -> Report:
    return Report(tag=handle.tag, native_id=handle.native_id or "", phase=None, reason=str(cause))
