# The config's stages, as rules. src/stagewise/jobs/kinds.py says what each kind of rule reads, writes and asks for.
from stagewise.workflow.experiment import load_experiment

experiment = load_experiment(workflow)


rule all:
    input:
        experiment.targets,


# First, on the submitting machine:
#   check                     imports every target, and checks its arguments
include: "rules/check.smk"
# For each stage:
#   train_<stage>             checkpoint.ckpt, from that of the stage before
#   convert_<stage>           model.safetensors
#   validate_<stage>          validation.json
#   test_<stage>              test.json
# And where the config asks for them:
#   fetch_, fit_              downloaded weights and fitted blocks, before training
#   gate_                     holds later stages back unless validation meets `require`
#   export_, onnx_, predict_  export/, model.onnx, predictions-<split>.csv
#   publish_                  an upload to the Hub
include: "rules/stages.smk"
# Last:
#   report                    report.html and summary.csv
include: "rules/report.smk"


onstart:
    experiment.on_start()


onsuccess:
    experiment.on_end(succeeded=True)


onerror:
    experiment.on_end(succeeded=False)
