"""Whether a job can be honoured, and where.

`routing` picks a backend, `admission` has the plugins admit each job, and `sweeps` gives a sweep's
members. None of them writes, so `besgate check` uses them too. `submit` then stores the `rows`.
"""
