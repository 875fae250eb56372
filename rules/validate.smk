for job in experiment.jobs("validate"):
    request = requests.for_evaluation(job.stage.settings.resources)

    rule:
        """Measure a stage's weights on the whole validation split."""
        name:
            job.rule
        input:
            experiment.inputs(job),
        output:
            report(job.output, category=job.stage.key, labels={"result": "validation"}),
        log:
            job.log,
        conda:
            experiment.environment(job.stage)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("validate.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
