from stagewise.jobs.command_line import job

with job() as this:
    this.take_stages_hash_seed()
    from stagewise.evaluation.onnx_export import export_onnx

    export_onnx(this.stage)
