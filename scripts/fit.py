from stagewise.workflow.jobs import job

with job() as this:
    this.take_stages_hash_seed()
    from stagewise.data.fitting import fit_stage

    fit_stage(this.stage)
