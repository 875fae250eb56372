# The profile behind `snakemake --profile slurm`.

# Your cluster. These hold for each job whose stage does not set them under `resources`.
default-resources:
  # slurm_partition: gpu        # `sinfo` lists them; without this line, the cluster's default
  # slurm_account: my_project   # `sacctmgr show associations user=$USER`; without this line, a guess
  runtime: 240                  # minutes; a stage that needs longer saves, and queues again
  mem_mb: 8000                  # for each node

executor: slurm
jobs: 20                        # queued or running at the same time
retries: 2                      # for errors; time limits and preemption use up none
keep-going: true                # a failed validation does not hold up the next stage
slurm-requeue: true
latency-wait: 90                # seconds that a new file may take to appear on another machine
slurm-init-seconds-before-status-checks: 10
