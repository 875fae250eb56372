for job in experiment.jobs("fetch"):

    rule:
        """Download weights, and pin them."""
        name:
            job.rule
        input:
            experiment.inputs(job),
        output:
            job.output,
        log:
            job.log,
        conda:
            experiment.environment(job.stage)
        localrule: True
        params:
            command=experiment.command("fetch.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
