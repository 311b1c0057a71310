"""The benchmarks are run by hand. This keeps the one that fills a store itself able to run."""

import runpy
from types import SimpleNamespace

from support import ROOT


def test_each_benchmarked_filter_selects_what_it_claims(tmp_path):
    bench = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/large_store.py"))
    size = min(bench.SIZES)
    site = bench.Site(tmp_path, size)
    try:
        for name, (who, terms) in bench.filters_for(size).items():
            _, reply = site.ask(who, bench.ENVELOPE.format(terms))
            assert reply.count(b"<bes:ActivityReference>") == bench.SELECTED, name
    finally:
        site.service.stop()
