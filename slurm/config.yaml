executor: slurm
jobs: 20
