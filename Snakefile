from stagewise.plan import resources as requests
from stagewise.workflow.experiment import Experiment

experiment = Experiment(workflow)


rule all:
    input:
        experiment.targets,


include: "rules/check.smk"
include: "rules/fetch.smk"
include: "rules/fit.smk"
include: "rules/train.smk"
include: "rules/convert.smk"
include: "rules/validate.smk"
include: "rules/gate.smk"
include: "rules/test.smk"
include: "rules/export.smk"
include: "rules/onnx.smk"
include: "rules/predict.smk"
include: "rules/publish.smk"
include: "rules/report.smk"


onstart:
    experiment.on_start()


onsuccess:
    experiment.on_end(succeeded=True)


onerror:
    experiment.on_end(succeeded=False)
