"""What runs in a worker process: whatever acts as a user, or calls a scheduler.

`tasks` names all that a worker can be asked to do, and `__main__` answers the requests.

submit       writes a job's scripts into its directory, and hands it to the scheduler
control      polls, cancels, holds and alters it there
inspect      reads an attempt's claim and exit record, also after a restore
staging/     copies its inputs and outputs
files        the files that a client puts and gets
directories  tidies and removes its directory
forwarding   takes the place of these for a job that another service runs
"""
