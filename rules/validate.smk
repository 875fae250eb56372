for stage in experiment.stages:
    request = requests.for_evaluation(stage.settings.resources)

    rule:
        """Measure a stage's weights on the whole validation split."""
        name:
            f"validate_{stage.name}"
        input:
            experiment.evaluation_inputs(stage),
        output:
            experiment.evaluation(stage, "validation"),
        log:
            experiment.folder(stage).log("validate"),
        conda:
            experiment.environment(stage)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("validate.py", stage),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
