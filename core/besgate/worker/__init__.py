"""What runs in a worker process: whatever acts as a user, or calls a scheduler.

`await worker.call(task, ...)` has `__main__` run a *task*, which is a function of these modules.
If its first parameter is a backend, the caller gives that one's name. The other arguments and the
result are plain values. They are sent as JSON, and read back by their annotations.

submit       writes a job's scripts into its directory, and hands it to the scheduler
control      polls, cancels, holds and alters it there
inspect      reads an attempt's claim and exit record, also after a restore
staging/     copies its inputs and outputs
files        the files that a client puts and gets
directories  tidies and removes its directory
tasks        asks a backend about its cluster and its reservations
forwarding   takes the place of these for a job that another service runs
"""
