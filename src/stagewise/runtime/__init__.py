"""The machine and the process that a job runs in: devices, threads, Slurm, imports and the hash seed."""
