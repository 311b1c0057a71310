"""The life of a job, from stored to settled. It runs as a process of its own: see `__main__`.

In the order in which a job meets them:

    unblocker   lets it go on, once its dependencies and the activation filters allow
    stager       fetches its inputs
    dispatcher   commits an attempt, and then submits it
    poller     polls the scheduler, and has `endings` judge the evidence in the job's home
    stager       delivers its outputs
    expiry       removes it

At any point the `canceller` may stop it, and the `controller` hold, change or requeue it. No part
calls another. Each moves jobs in a `transaction` of its backend's `active`, and the commit wakes
the parts that it concerns. `assembly` puts them together.
"""
