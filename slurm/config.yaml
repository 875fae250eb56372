# The profile behind `snakemake --profile slurm`.

# Your cluster. These are the defaults for whatever a stage does not set under `resources`.
default-resources:
  # slurm_partition: gpu        # `sinfo` lists them; without this line, the cluster's default
  # slurm_account: my_project   # `sacctmgr show associations user=$USER`; without this line, a guess
  runtime: 240                  # minutes; a stage that needs longer saves a checkpoint and is requeued
  mem_mb: 8000                  # for each node

executor: slurm
jobs: 20                        # queued or running at the same time
retries: 2                      # for errors; time limits and preemption do not use a retry
keep-going: true                # a failed validation does not block the next stage
slurm-requeue: true
latency-wait: 90                # seconds that a new file may take to appear on another machine
slurm-init-seconds-before-status-checks: 10
