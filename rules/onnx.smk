for job in experiment.jobs("onnx"):
    request = requests.for_conversion(job.stage.settings.resources)

    rule:
        """Export to ONNX, and check onnxruntime's output against PyTorch's."""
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
            command=experiment.command("export_onnx.py", job),
        shell:
            "{params.command} 2>&1 | tee {log:q} >&2"
