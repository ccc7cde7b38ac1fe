#!/usr/bin/env bash
#SBATCH --job-name=preheat-populate
#SBATCH --time=2:00:00
#
# Compiles a job's graphs into the store ahead of time, so that the prelude of the real job only has to restore them.
# Ask for the real job's nodes and GPUs, and set cache.store to a folder that outlives this job. The arguments go to
# `preheat run`.
#
#     sbatch --nodes=4 --gpus-per-node=8 slurm/populate-cache.sbatch job.yaml -- python train.py --pp 4 --tp 8
#
# sbatch runs a copy of this file, so PREHEAT_SLURM names the folder that it came from (default: ./slurm).
exec "${PREHEAT_SLURM:-slurm}/preheat-step" --budget 1h55m run "$@"
