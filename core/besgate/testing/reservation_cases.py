"""The backend suite's cases for advance reservations."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from unittest import mock

import attrs
import pytest

from besgate.backend import BackendError, Booked, Booking, Capability, Rejected
from besgate.model import UnsupportedFeature
from besgate.process.login import Login
from besgate.testing.aids import sh
from besgate.testing.plugin_cases import needs_plugin
from besgate.testing.rig import Rig


def _booking() -> Booking:
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) + timedelta(days=1)
    return Booking(
        tag=f"bgr{secrets.token_hex(6)}",
        start=start,
        end=start + timedelta(hours=1),
        slots=2,
        users=(Login.current().user,),
    )


def _needs_the_right(rig: Rig) -> None:
    if not rig.scheduler.may_reserve:
        pytest.skip("the tests' account may not make reservations")


def _listed(rig: Rig, booking: Booking) -> list[Booked]:
    return [each for each in rig.backend.reservations() if each.tag == booking.tag]


@contextlib.contextmanager
def _reserved(rig: Rig, booking: Booking) -> Iterator[str]:
    with mock.patch.dict(os.environ, TZ="EAST-5:45"):  # which the list is not read in
        native_id = rig.backend.reserve(booking)
    try:
        yield native_id
    finally:
        rig.backend.unreserve(native_id)


class ReservationCases:
    def test_reservation(self, rig: Rig) -> None:
        booking = _booking()
        if not rig.has(Capability.RESERVATIONS):
            with pytest.raises(Rejected, match="reservations"):
                rig.backend.reserve(booking)
            assert not rig.backend.reservations()
            rig.refused("reservations")
            return
        _needs_the_right(rig)
        with _reserved(rig, booking) as native_id:
            (booked,) = _listed(rig, booking)
            assert (booked.native_id, bool(booked.options)) == (native_id, True)
            for name in ("start", "end", "slots"):
                assert getattr(booked, name) in (None, getattr(booking, name))
        rig.until("`reservations` to drop one that was ended", lambda: not _listed(rig, booking))
        rig.backend.unreserve(native_id)  # one that is gone is no error
        with pytest.raises(BackendError):
            rig.backend.reserve(attrs.evolve(booking, slots=10**7))
        assert not _listed(rig, booking)

    def test_job_in_a_reservation(self, rig: Rig) -> None:
        needs_plugin("ares")
        request = {"duration": "30m"}
        if not rig.has(Capability.RESERVATIONS):
            with pytest.raises(UnsupportedFeature, match="'tested' has no advance reservations"):
                rig.client.request("POST", "/reservations", request)
            rig.refused("reservations")
            return
        _needs_the_right(rig)
        made = rig.client.request("POST", "/reservations", request)
        path = f"/reservations/{made['id']}"
        try:
            job = sh("true", extensions={"reservation": {"id": made["id"]}})
            ended = rig.run(job, longer=120)  # some schedulers start one only on the minute
            assert (ended.outcome, rig.client.request("GET", path)["jobs"]) == (
                "succeeded",
                [ended.id],
            )
            assert set(ended.hosts) <= set(made["hosts"])
        finally:
            rig.client.request("DELETE", path)
