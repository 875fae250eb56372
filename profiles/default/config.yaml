# Snakemake settings that hold everywhere, also beside another profile.

# After a kill, the same command carries on. That is safe because each stage has a lock of its own.
nolock: true
rerun-incomplete: true

# Fingerprints decide what is out of date, not Snakemake's record of code, params and software.
rerun-triggers: mtime
