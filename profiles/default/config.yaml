# Snakemake settings that always apply, even with another profile.

# After a kill, the same command resumes. That is safe because each stage has its own lock.
nolock: true
rerun-incomplete: true

# Fingerprints decide what is out of date, not Snakemake's record of code, params and software.
rerun-triggers: mtime
