"""The service's processes: starting them, talking to them, and running one as a user.

A `pool` holds workers, and calls each over a `channel`. A worker is a `child` of the caller or, for
a user at a site, of the `launcher`, which stays root. Nothing here knows what a worker does.
"""
