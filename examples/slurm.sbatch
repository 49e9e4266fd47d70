#!/usr/bin/env bash
# Llama 2 7B on four nodes: sbatch examples/slurm.sbatch 'data.train=corpus/*.bin'
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Five minutes before the limit, the run saves and stops. Submitted again, it resumes.
#SBATCH --signal=USR1@300
#SBATCH --requeue

srun --kill-on-bad-exit ftrain run specs/llama_7b.toml mesh.dp=4 mesh.fsdp=8 "$@"
