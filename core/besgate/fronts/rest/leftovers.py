"""The endpoints for what expired jobs have left."""

from attrs import frozen

from besgate.fronts.rest.control import ResultList
from besgate.fronts.rest.endpoint import Call, Endpoint, flag, number
from besgate.model import Result
from besgate.model.checks import MAX_NUMBER
from besgate.model.listings import LeftoverList
from besgate.model.status import refusal_of


@frozen
class LeftoverSelection:
    """Which leftovers to remove, by the ids of their jobs."""

    ids: tuple[int, ...]


async def list_leftovers(call: Call, after: int, all_users: bool) -> LeftoverList:
    """List what your expired jobs made and did not deliver, with the sizes."""
    return await call.service.leftovers.page(call.caller, after, all_users)


async def remove_leftovers(call: Call) -> ResultList:
    """Remove leftovers, except those that an unfinished job links to."""
    ids = (await call.json(LeftoverSelection)).ids
    refusals = await call.service.leftovers.remove(call.caller, ids)
    return ResultList(
        tuple(Result(n, refusal_of(refusals[n]) if n in refusals else None) for n in ids)
    )


_AFTER = number("after", "Only those with a higher id.", 0, MAX_NUMBER, 0)
_ALL = flag("all_users", "Everyone's. This needs the admin role.")

ENDPOINTS = (
    Endpoint("GET", "/leftovers", list_leftovers, (_AFTER, _ALL)),
    Endpoint("POST", "/leftovers/remove", remove_leftovers, body=LeftoverSelection),
)
