from stagewise.evaluation.onnx_export import export_onnx
from stagewise.workflow.jobs import job

with job() as this:
    export_onnx(this.stage)
