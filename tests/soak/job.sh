#!/bin/sh
# Every job's program:  job.sh "MARK STATUS SECONDS"
# Each line is one append, so those of jobs that run at once do not mix.
set -- $1
mark=$1 runs=${0%/*}/runs
id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}
note() { echo "$1 $mark $USER $(date +%s.%N) $id $PWD" >>"$runs"; }
note start
left=$3
while [ $((left -= 1)) -ge 0 ]; do sleep 1 && note alive; done
echo "output of $mark" || note no_output
text=nothing
[ ! -e input ] || read -r text <input
echo "made from $text" >result || note no_result
note end
exit "$2"
