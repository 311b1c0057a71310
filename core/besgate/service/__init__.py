"""The operations, and who may use them. Nothing here knows HTTP or SOAP.

`Service` puts the parts together. A request enters by `access`; a new job then passes
`jobs.reception`, which has `admission` judge it, and goes to the store.
"""
