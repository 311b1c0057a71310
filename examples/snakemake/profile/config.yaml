executor: cluster-generic
cluster-generic-submit-cmd: >-
  besgate submit --ignore-directives --name {name} --label snakemake="$(pwd)" --cpus-per-task {threads}
  --memory-per-node {resources.mem_mb}MiB --wall-time {resources.runtime}m
# Snakemake finds these two in this folder.
cluster-generic-status-cmd: status.sh
cluster-generic-cancel-cmd: cancel.sh
default-resources:
  mem_mb: 500
  runtime: 10
jobs: 100
# These checks are answered by besgate, and never reach the scheduler.
seconds-between-status-checks: 2
latency-wait: 60
