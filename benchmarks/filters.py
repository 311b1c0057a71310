"""Filters on a large store beside a small one, through a real service."""

import contextlib
import statistics
import tempfile
from pathlib import Path

from large_store import ENVELOPE, SELECTED, SIZES, Site, filters_for
from rig import SCALE, table

SMALL, LARGE = SIZES[0], SIZES[0] * max(round(SCALE * SIZES[1] / SIZES[0]), 2)
REQUESTS = 40


def selection(site, size, name):
    who, terms = filters_for(size)[name]
    seconds, reply = site.ask(who, ENVELOPE.format(terms))
    assert reply.count(b"<bes:ActivityReference>") == SELECTED, reply[-500:]
    return seconds


@table("Filter", f"{SMALL:,} stored", f"{LARGE:,} stored", "Ratio")
def filters():
    with contextlib.ExitStack() as stack:
        sites = {}
        for size in SMALL, LARGE:
            sites[size] = Site(Path(stack.enter_context(tempfile.TemporaryDirectory())), size)
            stack.callback(sites[size].service.stop)
        for name in filters_for(SMALL):
            # By turns, so that both meet the same noise.
            turns = [[selection(sites[n], n, name) for n in sites] for _ in range(REQUESTS)]
            small, large = (1000 * statistics.median(each) for each in zip(*turns, strict=True))
            yield name, f"{small:.1f} ms", f"{large:.1f} ms", f"{large / small:.1f}"
