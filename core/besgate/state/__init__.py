"""Owning a state directory.

`opening` locks and upgrades it, with a `lease` where several hosts can see it. A restore reads
the `audit_log` through `audit_replay`.
"""
