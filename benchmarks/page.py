"""Puts a part's table in docs/performance.md, and draws that page's speed-ups."""

import re

from matplotlib import rc_context
from matplotlib.figure import Figure
from rig import ROOT

PAGE = ROOT / "docs/performance.md"


def line(cells):
    return f"| {' | '.join(cells)} |"


def head(cells):
    return f"{line(cells)}\n{line(['---'] * len(cells))}"


def replace(name, text):
    between = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    page, found = re.subn(between, lambda _: f"{text}\n", PAGE.read_text(), count=1)
    assert found, f"{PAGE} has no place for {name}"
    PAGE.write_text(page)


def draw():
    """From the page, so that it also has the parts that this run left out."""
    rows = re.findall(
        r"(?m)^\| ([^|]+) \| [^|]+ \| ([^|:]+):[^|]+ \| ([\d.]+)x \|", PAGE.read_text()
    )
    if not rows:
        return
    names = [f"{work} vs {peer}".replace("`", "") for work, peer, _ in rows]
    ratios = [float(ratio) for *_, ratio in rows]
    axes = (figure := Figure(figsize=(11, 0.28 * len(rows) + 1), layout="tight")).subplots()
    bars = axes.barh(names, [each - 1 for each in ratios], left=1, color="#4a6fa5")
    axes.bar_label(bars, [f"{ratio}x" for *_, ratio in rows], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Speed-up: right of the line, besgate is faster")
    axes.set(xlim=(max(min(ratios), 0.01) / 2, max(ratios) * 2), ylim=(len(rows), -1))
    axes.xaxis.set_major_formatter("{x:g}x")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "besgate"}):
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(PAGE.with_suffix(".svg"), metadata=metadata)
