for job in experiment.jobs("publish"):

    rule:
        """Upload the model to the Hugging Face Hub. It runs only when it is named."""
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
            command=experiment.command("publish.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
