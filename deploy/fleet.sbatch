#!/bin/sh
# Runs one campaign on many cores of a Slurm cluster, with one fuzzer for each task of a job array:
#
#   sbatch --array=1-100 --time=12:00:00 deploy/fleet.sbatch STORE [OPTIONS] -- ./target @@
#
# STORE is what --sync takes, and the rest goes to ptfuzz. ptfuzz, the target and the seeds have to be at the same
# paths on every node. Set PTFUZZ if ptfuzz is not on PATH. Give credentials in the environment, which sbatch hands
# on, and not in STORE: squeue shows a job's arguments to everybody.
#
#SBATCH --job-name=ptfuzz
#SBATCH --output=ptfuzz-%A_%a.log
#SBATCH --open-mode=append
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --requeue
# The last upload takes up to 20 seconds. B: sends the signal to this process, which by then is ptfuzz.
#SBATCH --signal=B:TERM@60
set -eu

if [ $# -lt 2 ]; then
    echo "usage: sbatch --array=1-N $0 STORE [OPTIONS] -- TARGET [ARGS]" >&2
    exit 2
fi
store=$1
shift

# On the node's own disk. A task that is requeued there resumes, and sends what it could not send before.
# Anywhere else it starts from the store.
out=${PTFUZZ_SCRATCH:-${TMPDIR:-/tmp}}/ptfuzz-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}-${SLURM_ARRAY_TASK_ID:-0}
# Other users share that disk.
mkdir -m 700 "$out" 2>/dev/null || true
if [ -L "$out" ] || [ "$(stat -c %u "$out")" != "$(id -u)" ]; then
    echo "cannot make $out a folder of this user's; set PTFUZZ_SCRATCH to another place" >&2
    exit 1
fi

exec "${PTFUZZ:-ptfuzz}" -o "$out" --sync "$store" "$@"
