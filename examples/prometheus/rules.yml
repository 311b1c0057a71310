# Alarms for a scrape job named besgate. docs/operations.md says what to do for each.
groups:
  - name: besgate
    rules:
      - alert: BesgateDown
        expr: up{job="besgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          runbook: docs/operations.md#besgatedown

      - alert: BesgateNotReady
        expr: besgate_check_ok == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The check {{ $labels.check }} fails on {{ $labels.instance }}"
          runbook: docs/operations.md#besgatenotready

      - alert: BesgateEngineRestarting
        expr: sum by (job) (increase(besgate_engine_starts_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The engine keeps being replaced"
          runbook: docs/operations.md#besgateenginerestarting

      - alert: BesgateStateDiskLow
        expr: besgate_state_free_bytes < 2^30
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Under 1 GiB is free for the state on {{ $labels.instance }}"
          runbook: docs/operations.md#besgatestatedisklow

      - alert: BesgateSchedulerDown
        expr: max by (job, backend) (besgate_scheduler_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The scheduler of {{ $labels.backend }} does not answer"
          runbook: docs/operations.md#besgateschedulerdown

      - alert: BesgateSchedulerFailing
        expr: |
          sum by (job, backend, call)
            (rate(besgate_scheduler_call_failures_total{kind=~"unavailable|unknown"}[10m]))
          / sum by (job, backend, call) (rate(besgate_scheduler_call_seconds_count[10m])) > 0.2
          unless on (job, backend) besgate_scheduler_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the calls to {{ $labels.call }} on {{ $labels.backend }} fail"
          runbook: docs/operations.md#besgateschedulerfailing

      - alert: BesgateSchedulerSlow
        expr: |
          histogram_quantile(0.9, sum by (job, backend, call, le)
            (rate(besgate_scheduler_call_seconds_bucket{call=~"submit|poll"}[10m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.call }} on {{ $labels.backend }} take over 10 s"
          runbook: docs/operations.md#besgateschedulerslow

      - alert: BesgateDispatchStalled
        expr: |
          max by (job, backend) (besgate_unfinished_jobs{phase=~"ready|submitting"}) > 0
          and on (job, backend) increase(besgate_dispatch_lag_seconds_count[10m]) == 0
          and on (job, backend) besgate_slots_used < besgate_slots / 2
          and on (job, backend) besgate_scheduler_up == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Jobs are ready for {{ $labels.backend }}, and none is submitted"
          runbook: docs/operations.md#besgatedispatchstalled

      - alert: BesgateDispatchSlow
        expr: |
          histogram_quantile(0.9, sum by (job, backend, le)
            (rate(besgate_dispatch_lag_seconds_bucket[15m]))) > 300
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Ready jobs wait over 5 minutes to be submitted to {{ $labels.backend }}"
          runbook: docs/operations.md#besgatedispatchslow

      - alert: BesgateJobsLost
        expr: max by (job, backend) (increase(besgate_jobs_ended_total{outcome="lost"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.backend }} have vanished with no result"
          runbook: docs/operations.md#besgatejobslost

      - alert: BesgateDirectoriesUnusable
        expr: besgate_jobs_awaiting_directory > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.backend }} wait for their directories"
          runbook: docs/operations.md#besgatedirectoriesunusable

      - alert: BesgateJobsCannotRun
        expr: |
          max by (job, backend, outcome)
            (increase(besgate_jobs_ended_total{outcome=~"start_failure|staging|rejected"}[30m])) > 20
          > on (job, backend) group_left () 0.5 * sum by (job, backend)
            (max by (job, backend, outcome) (increase(besgate_jobs_ended_total[30m])))
        labels: {severity: warning}
        annotations:
          summary: "Most jobs on {{ $labels.backend }} end as {{ $labels.outcome }}"
          runbook: docs/operations.md#besgatejobscannotrun

      - alert: BesgateNotAccepting
        expr: max by (job) (besgate_accepting) == 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "An administrator has stopped the accepting of jobs"
          runbook: docs/operations.md#besgatenotaccepting

      - alert: BesgateBackupOld
        expr: time() - max by (job) (besgate_backup_timestamp_seconds) > 26 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The last backup is over a day old"
          runbook: docs/operations.md#besgatebackupold
