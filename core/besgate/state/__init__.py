"""Owning a state directory.

`opening` locks and upgrades it, with a `lease` where several hosts can see it. The `audit_log`
is what a restore goes on from.
"""
