for job in experiment.jobs("test"):
    request = requests.for_evaluation(job.stage.settings.resources)

    rule:
        """Measure a stage's weights on the whole test split."""
        name:
            job.rule
        input:
            experiment.inputs(job),
        output:
            report(job.output, category=job.stage.key, labels={"result": "test"}),
        log:
            job.log,
        conda:
            experiment.environment(job.stage)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("test.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
