"""Owning a state directory.

`opening` locks and upgrades it, with a `lease` where several hosts can see it. `backups` copies
and restores it, and a restore goes on from the `audit_log`.
"""
