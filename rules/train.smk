for job in experiment.jobs("train"):
    request = requests.for_training(job.stage.settings.resources)

    rule:
        """Train a stage, or carry on from its newest checkpoint."""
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
            command=experiment.command("train.py", job),
        shell:
            "exec {params.command} --threads {threads}"
