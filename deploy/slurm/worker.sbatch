#!/usr/bin/env bash
# Lends an allocation to a Graphmill fleet: a worker for each GPU, or for each node if it has none.
#   env -u GRAPHMILL_TOKEN sbatch --nodes 2 --gpus-per-node 4 --time 8:00:00 worker.sbatch URL TOKEN_FILE
# The token is in a file because Slurm stores a job's arguments and environment.
#
#SBATCH --job-name=graphmill
#SBATCH --output=graphmill-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
# The workers are told to drain this long before the end. Keep it 60 s above GRAPHMILL_DRAIN_SECONDS,
# since Slurm looks at the clock only now and then. SIGURG harms no process that does not expect it.
#SBATCH --signal=URG@120
set -euo pipefail

fail() { echo "worker.sbatch: $*" >&2; exit 2; }

# Runs on each node.
lend() {
    local gpus=${SLURM_GPUS_ON_NODE:-0} devices=cpu workers=1
    # Named, so that it takes no GPU that is another job's, and no CPU in place of a GPU.
    if ((gpus)); then
        devices=$(seq --separator , --format cuda:%g 0 $((gpus - 1))) workers=$gpus
    else
        # A worker's default is half of the box, and the job has only a part of that.
        local mib=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))}
        ((mib == 0)) || export GRAPHMILL_MEMORY=${GRAPHMILL_MEMORY:-$((mib / 2))MiB}
    fi
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((SLURM_CPUS_ON_NODE + workers - 1) / workers))}

    # On the node's own disk, and removed, since it holds tenants' weights.
    scratch=$(mktemp --directory --tmpdir "graphmill-$SLURM_JOB_ID-XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    local token
    token=$(<"$2")
    # Some clusters signal only this shell. Others signal every process, and twice in a preemption,
    # which would cut a drain short. So the workers ignore SIGTERM, and hear only from this shell.
    (
        trap '' TERM
        export TMPDIR=$scratch GRAPHMILL_TOKEN=$token
        exec graphmill worker --url "$1" --devices "$devices" --cache "$scratch/cache"
    ) &
    supervisor=$!
    trap 'kill -USR1 "$supervisor" 2>/dev/null || true' TERM URG USR1
    while kill -0 "$supervisor" 2>/dev/null; do wait "$supervisor" || true; done
    wait "$supervisor"
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit this with sbatch"
(($# == 2)) || fail "give the scheduler's URL, and a file that holds a worker's token"
[[ -f $2 && -r $2 && -s $2 ]] || fail "cannot read a token from the file that is named second"
command -v graphmill >/dev/null || fail "graphmill is not on PATH; activate its environment first"

# sbatch exports its caller's variables, and a node that runs tenants' graphs should hold none of these.
for name in GRAPHMILL_{TOKEN,WORKER_TOKEN,DATABASE,BROKER,WORKER_BROKER} PGPASSWORD; do
    [[ -z ${!name:-} ]] ||
        echo "worker.sbatch: $name is kept from the nodes, but Slurm has stored it. Submit with: env -u $name sbatch" >&2
    unset "$name"
done

# srun does not always inherit --cpus-per-task. A node that fails should not take the others along.
exec srun --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    --export ALL --kill-on-bad-exit=0 --wait 0 --label \
    bash -euc "$(declare -f lend)"'; lend "$@"' graphmill "$1" "$(realpath "$2")"
