for job in experiment.jobs("gate"):

    rule:
        """Hold later stages back unless validation meets `require`."""
        name:
            job.rule
        input:
            experiment.inputs(job),
        output:
            job.output,
        log:
            job.log,
        retries: 0
        localrule: True
        conda:
            experiment.environment(job.stage)
        params:
            command=experiment.command("gate.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
