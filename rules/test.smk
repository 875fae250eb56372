for stage in experiment.stages:
    request = requests.for_evaluation(stage.settings.resources)

    rule:
        """Measure a stage's weights on the whole test split."""
        name:
            f"test_{stage.name}"
        input:
            experiment.evaluation_inputs(stage),
        output:
            experiment.evaluation(stage, "test"),
        log:
            experiment.folder(stage).log("test"),
        conda:
            experiment.environment(stage)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("test.py", stage),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
