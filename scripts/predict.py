from stagewise.jobs.command_line import job

with job() as this:
    this.take_stages_hash_seed()
    from stagewise.evaluation.predictions import predict_split

    predict_split(this.stage, this.argument)
