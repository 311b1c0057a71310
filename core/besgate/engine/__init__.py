"""The life of a job, from stored to ended. It runs as a process of its own: see `__main__`.

`steps/` has the steps, in the order in which a job meets them:

    unblock    lets it go on, once its dependencies and the activation filters allow
    stage      fetches its inputs
    dispatch   commits an attempt, and then submits it
    poll       polls the scheduler, and has `outcome` judge the files in the job's directory
    stage      delivers its outputs
    expire     removes it

At any point `cancel` may stop it, and `control` hold, change or requeue it. No step calls another.
Each moves jobs in a `transaction` of its backend's `active_jobs`, and the commit wakes the steps
that it concerns. `backend_state` has all else that they share, and `link` is the front's end.
"""
