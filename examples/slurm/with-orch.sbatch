#!/bin/bash
# Runs a training command with orch beside it, on every node of the allocation:
#
#   sbatch --job-name train --nodes 2 --ntasks-per-node 8 with-orch.sbatch python train.py
#   source orch-JOBID.env && orch profile --job train
#
# If orch fails, the training goes on.
set -u

# Every node must reach the store: a bucket, or a folder on a shared file system.
export ORCH_STORE=${ORCH_STORE:-$SLURM_SUBMIT_DIR/orch-sessions}
# On each node's own disk. Like the ports, it is apart from other jobs' on the same node.
export ORCH_STATE_DIR=/tmp/orch-$UID-$SLURM_JOB_ID
api_port=$((20000 + SLURM_JOB_ID % 4000 * 2))
ray_port=$((api_port + 1))
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

token=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
settings=$SLURM_SUBMIT_DIR/orch-$SLURM_JOB_ID.env
(umask 077 && echo "export ORCH_ADDRESS=http://$head:$api_port ORCH_TOKEN=$token" >"$settings")

on_each_node() {
    srun --overlap --nodes "$SLURM_JOB_NUM_NODES" --ntasks "$SLURM_JOB_NUM_NODES" \
        --ntasks-per-node 1 --cpu-bind none --mpi none --kill-on-bad-exit=0 --job-name orch "$@"
}

ORCH_TOKEN=$token on_each_node bash -c '
    up=(orch up --foreground --node-name "$SLURMD_NODENAME")
    if [ "$SLURMD_NODENAME" = "$1" ]; then
        exec "${up[@]}" --host 0.0.0.0 --port "$2" --ray-port "$3"
    fi
    exec "${up[@]}" --join "$1:$3"
' _ "$head" "$api_port" "$ray_port" &

srun --overlap orch run --job "$SLURM_JOB_NAME" -- "$@"
status=$?

on_each_node orch down
rm -f "$settings"
exit $status
