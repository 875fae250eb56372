from stagewise.workflow.jobs import job

with job() as this:
    this.take_stages_hash_seed()
    from stagewise.evaluation.splits import evaluate_stage

    evaluate_stage(this.stage, "validation")
