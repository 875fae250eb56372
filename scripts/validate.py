from stagewise.jobs.command_line import job

with job() as this:
    this.take_stages_hash_seed()
    from stagewise.evaluation.measuring import evaluate_stage

    evaluate_stage(this.stage, "validation")
