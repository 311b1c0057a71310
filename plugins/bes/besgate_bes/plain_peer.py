"""Any service of the HPC Basic Profile, by the five operations of BES-Factory.

One that says that it is a besgate also gets each job held, and then released.
"""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence

from lxml import etree

from besgate.backend import BackendError, Deferred, Handle, Parcel, Rejected, Report
from besgate.hookspecs import Element, add_element
from besgate.model import Outcome, Phase, State
from besgate_bes import notes, soap
from besgate_bes.attributes import Offer
from besgate_bes.peer import Arrival, RemotePeer, phase_of
from besgate_bes.soap import BES, BESGATE, Fault, text

_JSDL = "http://schemas.ggf.org/jsdl/2005/11/jsdl"
_KEY = "{http://schemas.ggf.org/bes/2006/08/bes-extensions}IdempotentActivityID"
_SAID_BY_SPMD = "{urn:besgate:jsdl:1}Tasks", "{urn:besgate:jsdl:1}CPUsPerTask"
_HOLD = "{urn:besgate:jsdl:1}Hold"
_REFUSALS = {"UnsupportedFeatureFault", "InvalidRequestMessageFault"}


class _Forbidden(Rejected):
    """The credential may not submit such a job."""


class PlainPeer(RemotePeer):
    _offer: Offer

    def handshake(self) -> None:
        self._offer = Offer.read(soap.factory_attributes(self._endpoint))
        if not self._offer.accepting:
            raise Deferred("the far side is not accepting new jobs")

    def send(self, parcel: Parcel) -> Arrival:
        handle = parcel.handle
        if notes.declined(handle).exists():  # a gateway may have said so after passing it on
            self._search([handle])
            for _, reference in _references([handle]):
                return Arrival(parcel, _native_id(reference), is_held=False)
        hold = self._offer.holds
        try:
            reference = self._create(parcel, hold=hold)
        except _Forbidden:
            if not hold:
                raise
            reference = self._create(parcel, hold=(hold := False))  # as for a token for templates
        _keep(handle, reference)
        return Arrival(parcel, _native_id(reference), is_held=hold)

    def _create(self, parcel: Parcel, *, hold: bool) -> Element:
        """Returns the activity's reference."""
        document = etree.Element(f"{{{BES}}}ActivityDocument")
        annotations = self._endpoint.settings.hop, _annotation(parcel.handle)
        document.append(definition := _annotated(soap.parse(parcel.jsdl.encode()), annotations))
        etree.strip_elements(document, *_SAID_BY_SPMD)
        if hold:
            add_element(definition[0], _HOLD, hold)
        if self._offer.idempotent:
            add_element(document, _KEY, parcel.handle.tag)
        try:
            reply = soap.call(self._endpoint, "CreateActivity", [document])
        except soap.Busy as busy:
            if self._offer.idempotent:
                raise
            notes.write(notes.declined(parcel.handle))
            raise Deferred(str(busy)) from None
        except Fault as fault:
            if "NotAcceptingNewActivitiesFault" in fault.kinds:
                raise Deferred(str(fault)) from None
            if "NotAuthorizedFault" in fault.kinds:
                raise _Forbidden(str(fault)) from None
            if fault.code.startswith("Client") or fault.kinds & _REFUSALS:
                raise Rejected(str(fault)) from None
            raise
        if (reference := reply.find("{*}ActivityIdentifier")) is None:
            raise BackendError("the far side's answer names no activity")
        return reference

    def release(self, arrivals: Sequence[Arrival]) -> None:
        request = etree.Element(f"{{{BESGATE}}}ControlActivities", action="release")
        for _, reference in _references([arrival.parcel.handle for arrival in arrivals]):
            add_element(request, f"{{{BESGATE}}}ActivityIdentifier").extend(reference)
        reply = soap.send(self._endpoint, f"{BESGATE}/ControlPortType", request)
        if (fault := reply.find("{*}Response/{*}Fault")) is not None:
            raise Fault(fault)

    def reports(self, handles: Sequence[Handle]) -> list[Report]:
        if unknown := [handle for handle in handles if not notes.reference(handle).exists()]:
            self._search(unknown)
        known = list(_references(handles))
        replies = self._ask_each("GetActivityStatuses", [reference for _, reference in known])
        reports = {
            handle: _report(handle, reference, reply)
            for (handle, reference), reply in zip(known, replies, strict=True)
            if reply is not None
        }
        decisive = [h for h, each in reports.items() if each.phase is Phase.DONE or not h.native_id]
        taken = self._taken_over(decisive)
        return [report for handle, report in reports.items() if handle not in taken]

    def cancel(self, handles: Sequence[Handle]) -> None:
        """The next poll says how each has fared."""
        taken = self._taken_over(handles)
        own = [reference for handle, reference in _references(handles) if handle not in taken]
        list(self._ask_each("TerminateActivities", own))

    def _taken_over(self, handles: Sequence[Handle]) -> set[Handle]:
        """Those whose reference now names another job, as the far side has begun its ids again.

        A document with no annotations proves nothing, since a product may drop them.
        """
        known = list(_references(handles))
        try:
            found = list(self._annotations([reference for _, reference in known]))
        except BackendError:  # or no job could ever end where documents are not to be had
            return set()
        pairs = zip(known, found, strict=False)
        taken = {handle for (handle, _), own in pairs if own and _annotation(handle) not in own}
        for handle in taken:
            notes.reference(handle).unlink(missing_ok=True)
        return taken

    def _annotations(self, references: Sequence[Element]) -> Iterator[set[str]]:
        """Of each in turn, for as long as the far side gives the documents."""
        with contextlib.suppress(Fault):
            for reply in self._ask_each("GetActivityDocuments", references):
                found = () if reply is None else reply.iter("{*}JobAnnotation")
                yield {(each.text or "").strip() for each in found}

    def _search(self, handles: Sequence[Handle]) -> None:
        """Among all that the far side lists, for those whose reply has not reached us."""
        wanted = {_annotation(handle): handle for handle in handles}
        document = soap.factory_attributes(self._endpoint, activities=True)
        references = document.findall("{*}ActivityReference")
        for reference, found in zip(references, self._annotations(references), strict=False):
            for annotation in found & wanted.keys():
                _keep(wanted[annotation], reference)

    def _ask_each(self, operation: str, references: Sequence[Element]) -> Iterator[Element | None]:
        """Each one's Response, or None if the far side does not know it."""
        for batch in self._batches(references):
            try:
                reply = soap.call(self._endpoint, operation, map(_as_identifier, batch))
            except Fault as fault:
                if not fault.is_unknown_activity:
                    raise
                # Some fail the whole request for one such.
                for reference in batch:
                    yield from self._ask_each(operation, [reference]) if batch[1:] else [None]
                continue
            if len(responses := reply.findall("{*}Response")) != len(batch):
                raise BackendError(
                    f"the far side answers for {len(responses)} of {len(batch)} activities; "
                    "try a batch_size of 1"
                )
            for response in responses:
                own = response.find("{*}Fault")
                yield None if own is not None and Fault(own).is_unknown_activity else response


def _annotation(handle: Handle) -> str:
    return f"besgate-tag:{handle.tag}"


def _annotated(definition: Element, annotations: Sequence[str]) -> Element:
    description = definition[0]
    if (identification := description.find("{*}JobIdentification")) is None:
        description.insert(0, identification := etree.Element(f"{{{_JSDL}}}JobIdentification"))
    place = len(list(identification.iter("{*}JobName", "{*}Description", "{*}JobAnnotation")))
    for each in annotations:
        identification.insert(place, add_element(identification, f"{{{_JSDL}}}JobAnnotation", each))
    return definition


def _keep(handle: Handle, reference: Element) -> None:
    notes.write(notes.reference(handle), etree.tostring(reference, with_tail=False))


def _references(handles: Sequence[Handle]) -> Iterator[tuple[Handle, Element]]:
    for handle in handles:
        with contextlib.suppress(FileNotFoundError):
            yield handle, soap.parse(notes.reference(handle).read_bytes())


def _as_identifier(reference: Element) -> Element:
    identifier = copy.deepcopy(reference)
    identifier.tag, identifier.tail = f"{{{BES}}}ActivityIdentifier", None
    return identifier


def _native_id(reference: Element) -> str:
    """For people. Products put their id in the first parameter, or else in the address."""
    first = (reference.findtext("{*}ReferenceParameters/*") or "").strip()
    return " ".join((first or text(reference, "Address") or "activity").split())[:200]


def _report(handle: Handle, reference: Element, response: Element) -> Report:
    native_id = _native_id(reference)
    status, fault = response.find("{*}ActivityStatus"), response.find("{*}Fault")
    if status is None or status.get("state") not in set(State):
        return Report(tag=handle.tag, native_id=native_id, phase=None)
    state = State(status.get("state", ""))
    written = text(status, "ExitCode") or ""
    code = int(written) if re.fullmatch(r"-?[0-9]{1,10}", written) else None
    outcome = _outcome(state, code, text(status, "Outcome")) if state.ended else None
    reason = text(status, "Reason") or (None if fault is None else Fault(fault).words)
    if state is State.FINISHED and code is None:
        reason = reason or "the far side gives no exit code"
    phase = phase_of(state, etree.QName(status[0]).localname if len(status) else None)
    is_at_a_besgate = reference.find(f".//{{{BESGATE}}}Id") is not None
    is_arriving = handle.native_id is None and phase is Phase.HELD and is_at_a_besgate
    return Report(
        tag=handle.tag,
        native_id=native_id,
        phase=Phase.SUBMITTING if is_arriving else phase,
        outcome=outcome,
        reason=reason,
        exit_code=code,
    )


def _outcome(state: State, exit_code: int | None, named: str | None) -> Outcome:
    if state is State.FINISHED:
        return Outcome.EXIT_NONZERO if exit_code else Outcome.SUCCEEDED
    if state is State.CANCELLED:
        return Outcome.CANCELLED
    return next((o for o in Outcome if o == named and o.state is state), Outcome.FAILED)
