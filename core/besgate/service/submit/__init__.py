"""Whether a job can be honoured, and where.

`routing` picks a backend, `scripts` reads a batch script's directives, `sweeps` gives a sweep's
members, and `admitted` admits each job. Nothing here writes, so `besgate check` uses it too.
"""
