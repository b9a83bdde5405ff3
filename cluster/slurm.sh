#!/usr/bin/env bash
# Run one command on a Ray cluster inside a Slurm job. It has never run under Slurm.
# Activate the project's environment, then run in a directory that all nodes share:
#
#     sbatch cluster/slurm.sh uarn --task usps-mnist --time 3h30m
#
# Submit it again to resume. `uda-tuner status` and `stop` work from the login node,
# if file locks work across nodes (on Lustre: mounted with flock, not localflock).
#SBATCH --job-name=uda-tuner
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
set -euo pipefail

# Each job has its own token, temporary directory and ports, because nodes may be shared.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=/tmp/uda-$SLURM_JOB_ID
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
RAY_ADDRESS=$(python -c 'import ray; print(ray.util.get_node_ip_address())'):$port
export RAY_ADDRESS
# Ray needs 65,535 open files. Each node raises its own limit, because srun may not propagate it.
ray=(bash -c 'ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard; exec ray "$@"' ray
    start --block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK"
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
    --object-store-memory=2000000000 --memory=$((SLURM_MEM_PER_NODE * 800000)))

# Slurm kills these steps with the job. `ray stop` would also kill the Ray processes of other jobs.
srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "${ray[@]}" --head --port="$port" --ray-client-server-port=$((port + 1)) \
    --include-dashboard=false >/dev/null &
if ((workers = SLURM_JOB_NUM_NODES - 1)); then
    srun --nodes="$workers" --ntasks="$workers" --exclude="$SLURMD_NODENAME" \
        --cpus-per-task="$SLURM_CPUS_PER_TASK" "${ray[@]}" --address="$RAY_ADDRESS" >/dev/null &
fi
for _ in {1..120}; do
    [[ -e $RAY_TMPDIR/ray/ray_current_cluster ]] && break
    sleep 1
done

# Workers are used as they join. With exec, the command receives Slurm's SIGTERM and stops cleanly.
exec uda-tuner "$@"
