"""`make soak`. It runs under `tests/clusters/contained tests/clusters/accounts`."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from soak import databases, plan, run

parser = argparse.ArgumentParser(prog="soak")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--jobs", type=int, default=10_000)
parser.add_argument("--rounds", type=int, default=40)
parser.add_argument("--database", choices=databases.KINDS, default="sqlite")
parser.add_argument("--accounting", action="store_true", help="give Slurm a slurmdbd")
options = parser.parse_args()

output = Path(tempfile.mkdtemp(prefix="besgate-soak-"))
print(f"seed {options.seed}; the evidence and the service's log go to {output}", flush=True)
with run.cluster(options.accounting) as cluster:
    rounds = plan.rounds(options.seed, options.jobs, options.rounds)
    run.soak(rounds, cluster, output, options.database, say=partial(print, flush=True))
verdict = run.check(output)
print(verdict.stdout, verdict.stderr, sep="", end="")
sys.exit(verdict.returncode)
