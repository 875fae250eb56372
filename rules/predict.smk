for job in experiment.jobs("predict"):
    request = requests.for_evaluation(job.stage.settings.resources)

    rule:
        """Write the model's predictions for a split."""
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
            command=experiment.command("predict.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
