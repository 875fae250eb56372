for job in experiment.jobs("export"):
    request = requests.for_conversion(job.stage.settings.resources)

    rule:
        """Write the weights in another dtype, in shards, or those of one submodule."""
        name:
            job.rule
        input:
            experiment.inputs(job),
        output:
            directory(job.output),
        log:
            job.log,
        conda:
            experiment.environment(job.stage)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("export.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
