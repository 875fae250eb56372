for stage in experiment.stages:
    request = requests.for_training(stage.settings.resources)

    rule:
        """Train a stage, or carry on from its newest checkpoint."""
        name:
            f"train_{stage.name}"
        input:
            experiment.training_inputs(stage),
        output:
            experiment.folder(stage).checkpoint,
        log:
            experiment.folder(stage).log("train"),
        conda:
            experiment.environment(stage)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("train.py", stage),
        shell:
            "exec {params.command} --threads {threads}"
