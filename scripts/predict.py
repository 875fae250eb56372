from stagewise.evaluation.predictions import predict_split
from stagewise.workflow.jobs import job

with job() as this:
    predict_split(this.stage, this.argument)
