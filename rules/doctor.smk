# The Snakefile of `stagewise doctor`, which normal runs do not include.
from stagewise.doctor.rule import TrialRule

doctor = TrialRule(workflow, config["plan"])


rule try_site:
    output:
        doctor.trial.output,
    log:
        doctor.trial.log,
    retries: 0
    threads: doctor.request.threads
    resources:
        **doctor.request.resources,
    params:
        command=doctor.command,
        slurm_job=doctor.slurm_job,
    shell:
        "{params.command} {threads} {params.slurm_job} > {log:q} 2>&1"


onstart:
    doctor.on_start()
