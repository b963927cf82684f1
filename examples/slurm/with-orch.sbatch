#!/bin/bash
# Runs a training command with orch beside it, on every node of the allocation:
#
#   sbatch --job-name train --nodes 2 --ntasks-per-node 8 with-orch.sbatch python train.py
#   source orch-JOBID.env && orch profile --job train
#
# If orch fails, the training goes on.
# Run under Slurm 22.05, except for the handling of the state folder, which tests run with stand-ins.
set -u

random_hex() { od -An -N"$1" -tx1 /dev/urandom | tr -d ' \n'; }

on_each_node() {
    srun --overlap --nodes "$SLURM_JOB_NUM_NODES" --ntasks "$SLURM_JOB_NUM_NODES" \
        --ntasks-per-node 1 --cpu-bind none --mpi none --kill-on-bad-exit=0 --job-name orch "$@"
}

# Every node must reach the store: a bucket, or a folder on a shared file system.
export ORCH_STORE=${ORCH_STORE:-$SLURM_SUBMIT_DIR/orch-sessions}

# The state folder is on each node's own disk, and the job imports the agent from it. So its name is
# random and on no command line, and mkdir fails if another user has made it first.
export ORCH_STATE_DIR=/tmp/orch-$SLURM_JOB_ID-$(random_hex 12)
if ! on_each_node bash -c 'mkdir -m 700 "$ORCH_STATE_DIR"'; then
    echo "Cannot make $ORCH_STATE_DIR on every node. Training runs without orch." >&2
    unset ORCH_STATE_DIR
    exec srun "$@"
fi

api_port=$((20000 + SLURM_JOB_ID % 4000 * 2))
ray_port=$((api_port + 1))
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

token=$(random_hex 32)
settings=$SLURM_SUBMIT_DIR/orch-$SLURM_JOB_ID.env
rm -f "$settings"
(umask 077 && set -o noclobber &&
    echo "export ORCH_ADDRESS=http://$head:$api_port ORCH_TOKEN=$token" >"$settings")

# Ray's token runs any code on the nodes, so it is another one, and is written nowhere.
ORCH_TOKEN=$token ORCH_RAY_TOKEN=$(random_hex 32) on_each_node bash -c '
    up=(orch up --foreground --node-name "$SLURMD_NODENAME")
    if [ "$SLURMD_NODENAME" = "$1" ]; then
        exec "${up[@]}" --host 0.0.0.0 --port "$2" --ray-port "$3"
    fi
    exec "${up[@]}" --join "$1:$3"
' _ "$head" "$api_port" "$ray_port" &

srun --overlap orch run --job "$SLURM_JOB_NAME" -- "$@"
status=$?

# What the store did not take is moved off the nodes. A node that cannot move it keeps its folder.
unsent=$SLURM_SUBMIT_DIR/orch-$SLURM_JOB_ID-unsent
on_each_node bash -c '
    orch down || exit
    for recording in "$ORCH_STATE_DIR"/spool/*/; do
        [ -d "$recording" ] || continue
        (umask 077 && mkdir -p "$1/spool") && mv "$recording" "$1/spool/" || exit
    done
    rm -rf "$ORCH_STATE_DIR"
' _ "$unsent"
if [ -d "$unsent" ]; then
    echo "The store did not take all recordings. Once it works, this uploads and merges them:" >&2
    printf '  ORCH_STATE_DIR=%q orch up --foreground --port 0 --ray-port 0 --store %q\n' \
        "$unsent" "$ORCH_STORE" >&2
fi
rm -f "$settings"
exit $status
