"""python -m stand_ins DRIVER SPOOL COMMAND ARGUMENT...

A stand-in has a method for each command, which returns its status, its output and its errors.
"""

import sys

from stand_ins import lsf, posix_batch
from stand_ins.spool import Spool

driver, directory, command, *arguments = sys.argv[1:]
kind = {"pbspro": posix_batch.Pbs, "torque": posix_batch.Torque, "lsf": lsf.Lsf}[driver]
stand_in = kind(spool := Spool(directory))
with spool.turn():
    status, output, errors = (
        stand_in.unreachable(command) if spool.down else getattr(stand_in, command)(*arguments)
    )
sys.stdout.write(output)
sys.stderr.write(errors)
sys.exit(status)
