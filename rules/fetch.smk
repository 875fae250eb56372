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
        localrule: True
        conda:
            experiment.environment(job.stage)
        params:
            command=experiment.command("fetch.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
