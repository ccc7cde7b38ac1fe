#!/usr/bin/env bash
#SBATCH --job-name=preheat-check
#SBATCH --time=15
#
# Tests a set of nodes, with no job to follow. The arguments go to `preheat check`.
#
#     sbatch --nodes=64 --gpus-per-node=8 slurm/smoke-test.sbatch --set parallel.tp=8
#
# sbatch runs a copy of this file, so PREHEAT_SLURM names the folder that it came from (default: ./slurm).
exec "${PREHEAT_SLURM:-slurm}/preheat-step" --budget 12m check "$@"
