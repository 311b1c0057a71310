"""What runs in a worker process: whatever acts as a user, or calls a scheduler.

`await worker.call(task, ...)` has `__main__` run a *task*: a function of these modules, or a
backend's method. If its first parameter is a backend, the caller gives that one's name. The other
arguments and the result are plain values, sent as JSON and read back by their annotations.

submit       writes a job's scripts into its directory, and hands it to the scheduler
control      polls, cancels, holds and alters it there, and asks about the cluster
inspect      reads an attempt's claim and exit record, also after a restore
staging/     copies its inputs and outputs
files        the files that a client puts and gets
directories  tidies and removes its directory
forwarding   takes the place of these for a job that another service runs
"""
