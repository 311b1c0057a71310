"""Advance reservations, as `scontrol` takes and prints them in UTC. Pure functions."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from besgate.backend import Booked, Booking, CommandOutput, Rejected, read_count, submitted_id
from besgate_slurm import host_lists, replies

_TIME = "%Y-%m-%dT%H:%M:%S"
# Slurm's own words for these would mislead.
_CAUSES = {
    "nodes are busy": "that many cores of the partition are not free for all of that time",
    "Invalid user id": "one of the users has no account on the cluster, or the service's own "
    "account is not a Slurm operator",
    "Unspecified error": "one of the users may have no account on the cluster",
}


def fields(booking: Booking, default_queue: str | None) -> list[str]:
    values = {
        "ReservationName": booking.tag,
        "StartTime": f"{booking.start:{_TIME}}" if booking.start > datetime.now(UTC) else "now",
        "EndTime": f"{booking.end:{_TIME}}",
        "CoreCnt": booking.slots,
        "Users": ",".join(booking.users),
        "PartitionName": booking.queue or default_queue,
    }
    return [f"{name}={value}" for name, value in values.items() if value]


def name(created: CommandOutput) -> str:
    for words, cause in _CAUSES.items():
        if words in created.stderr:
            raise Rejected(f"{cause} (Slurm says: {created.stderr.splitlines()[0]})")
    return submitted_id(created, r"Reservation created: (\w+)", replies.SUBMIT_ERRORS, {})


def listed(text: str) -> Iterator[Booked]:
    for line in re.findall(r"(?m)^ReservationName=.*", text):
        # A comment comes last, and can have any text.
        said = dict(reversed(re.findall(r"(\w+)=(?!\(null\))(\S*)", line)))
        yield Booked(
            tag=said["ReservationName"],
            native_id=said["ReservationName"],
            options={"reservation": said["ReservationName"]},
            queue=said.get("PartitionName"),
            start=_time(said.get("StartTime", "")),
            end=_time(said.get("EndTime", "")),
            slots=read_count(said.get("CoreCnt")),
            hosts=host_lists.expand(said.get("Nodes", "")),
        )


def _time(text: str) -> datetime | None:
    """A site's SLURM_TIME_FORMAT can give it any form."""
    try:
        return datetime.strptime(text, _TIME).replace(tzinfo=UTC)
    except ValueError:
        return None
