#!/bin/bash
# Stands in for sbatch, squeue and scancel, by the name of its link. The folder `queue` holds a
# file for each job: its state and reason. Files named `refuse`, `pending` and `down` steer it.
case $(basename "$0") in
sbatch)
    id=$(($(ls queue | grep -c state) + 1))
    if [ -e refuse ] && [ $id -gt "$(cat refuse)" ]; then
        echo "sbatch: error: Batch job submission failed: Invalid partition name specified" >&2
        exit 1
    fi
    if [ -e pending ]; then
        echo "PENDING|$(cat pending)" > queue/$id.state
    else
        cp "$1" queue/$id.sh
        echo "RUNNING|None" > queue/$id.state
        (
            setsid bash queue/$id.sh > slurm-$id.out 2>&1 &
            echo $! > queue/$id.pid
            wait $!
            grep -q RUNNING queue/$id.state && echo "FAILED|NonZeroExitCode" > queue/$id.state
        ) > /dev/null 2>&1 &
    fi
    echo "Submitted batch job $id"
    ;;
squeue)
    if [ -e down ]; then
        echo "slurm_load_jobs error: Unable to contact slurm controller" >&2
        exit 1
    fi
    for file in queue/*.state; do echo "$(basename "$file" .state)|$(cat "$file")"; done
    ;;
scancel)
    for id in "$@"; do
        echo "${STATE:-CANCELLED}|None" > queue/$id.state
        [ ! -e queue/$id.pid ] || kill -KILL -- -"$(cat queue/$id.pid)"
    done
    ;;
esac
