"""besgate beside its peers, in one run. Each part prints a table.

tests/clusters/contained python benchmarks/run.py [--write] [PART[:ONLY]...]      (as root)

--write puts the tables in docs/performance.md, as `make bench` does. For a quick look, set
BENCH_ROUNDS=1, and BENCH_SCALE=0.1 for a tenth of the sizes. `waits:sweep` and `wide:cancel` run
only some rows. Neither these nor other sizes are written.
"""

import os
import platform
import sys
import tempfile
import time
import traceback
from importlib.metadata import version

import filters
import large_files
import page
import queueing
import rates
import scale
import small_files
import waits
import wide
from rig import ROUNDS, SCALE, output, seconds, slurm

PARTS = {
    part.__name__: part
    for part in (
        *(rates.accepts, rates.reads, queueing.submissions, queueing.sweeps, queueing.latencies),
        *(small_files.small_files, large_files.large_files, waits.waits, wide.wide),
        *(scale.at_rest, scale.growth, filters.filters),
    )
}
BY_DEFAULT = [name for name in PARTS if name != "filters"]  # it has a million jobs to store first


def machine():
    with tempfile.TemporaryFile(buffering=0) as file:
        fsync = seconds(lambda: (file.write(b"x" * 4096), os.fsync(file.fileno())), 200)
    with slurm():
        release = output("sbatch", "--version").split()[-1]
    return (
        f"{os.cpu_count()} cores, Python {platform.python_version()}, Slurm {release}, "
        f"PSI/J {version('psij-python')}. An fsync takes {1000 * fsync:.2f} ms. "
        f"Rounds: {ROUNDS}."
    )


def run(part, *only):
    began, lines = time.monotonic(), [page.head(part.head)]
    print(lines[0], flush=True)
    for row in part(*only):
        lines.append(page.line(row))
        print(lines[-1], flush=True)
    print(f"\n{part.__name__} took {time.monotonic() - began:.0f} s.\n")
    return "\n".join(lines)


def main(arguments):
    chosen = [each.split(":", 1) for each in arguments if each != "--write"]
    writes = "--write" in arguments and SCALE == 1
    if not os.environ.get("BESGATE_CONTAINED") or {name for name, *_ in chosen} - PARTS.keys():
        sys.exit(f"{__doc__}\nThe parts are {', '.join(PARTS)}.")
    failed = []
    for name, *only in chosen or zip(BY_DEFAULT):
        try:
            text = run(PARTS[name], *only)
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            failed.append(name)
            continue
        if writes and not only:
            page.replace(name, text)
    if writes:
        page.replace("machine", machine())
        page.draw()
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
