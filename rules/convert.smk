for stage in experiment.stages:
    request = requests.for_conversion(stage.settings.resources)

    rule:
        """Write a stage's weights as safetensors."""
        name:
            f"convert_{stage.name}"
        input:
            experiment.conversion_inputs(stage),
        output:
            experiment.folder(stage).model,
        log:
            experiment.folder(stage).log("convert"),
        conda:
            experiment.environment(stage)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command("convert.py", stage),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
