# The stages and tasks, as rules. src/stagewise/jobs/kinds.py says what each kind of rule reads, writes and requests.
from stagewise.workflow.experiment import load_experiment

experiment = load_experiment(workflow)


rule all:
    input:
        experiment.targets,


# First, on the submitting machine:
#   check                     imports every target, and checks its arguments
include: "rules/check.smk"
# For each stage:
#   train_<stage>             checkpoint.ckpt, starting from its parent's
#   convert_<stage>           model.safetensors
#   validate_<stage>          validation.json
#   test_<stage>              test.json
# And where the config asks for them:
#   task_<name>               a function or a command of your own
#   train_<stage>_at_<step>   a stage's state at an earlier step
#   evaluate_<name>_<stage>   evaluation-<name>.json
#   fetch_, fit_              downloaded weights and fitted blocks, before training
#   gate_                     blocks later stages unless validation meets `require`
#   export_, onnx_, predict_  export/, model.onnx, predictions-<split>.csv
#   publish_                  an upload to the Hub
include: "rules/stages.smk"
# With `promote` or `search`. The run adds the jobs that follow a choice once that is made.
#   sample_<n>                asks the sampler for its next trials
#   promote_<stage>           chooses the variants that go on
#   choose_best               best/, with the best variant's results and config
include: "rules/search.smk"
# Last:
#   report                    report.html and summary.csv
include: "rules/report.smk"
# For rules of your own:
#   link_result_file          the link that stagewise.workflow.result_file returns
include: "rules/files.smk"
