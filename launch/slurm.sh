#!/bin/sh
# 1.1B parameters on FineWeb-Edu, on two nodes of eight GPUs, four hours at a time until it is done.
#   PARTITION=gpu launch/slurm.sh [more flags of jaxlm train]
# Run it in a folder that the nodes share.
exec jaxlm launch slurm --nodes 2 --gpus_per_node 8 --cpus_per_task 8 --time 4:00:00 \
  --sbatch "partition=${PARTITION:?}" mem=0 ${DRY_RUN:+--dry-run} -- \
  --config llama_1b_fineweb --data.cache_dir cache "$@"
