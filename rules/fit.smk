for job in experiment.jobs("fit"):
    request = requests.for_conversion(job.stage.settings.resources)

    rule:
        """Fit the data blocks on the training split."""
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
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("fit.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
