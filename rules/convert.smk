for job in experiment.jobs("convert"):
    request = requests.for_conversion(job.stage.settings.resources)

    rule:
        """Write a stage's weights as safetensors."""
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
            command=experiment.command("convert.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
