from stagewise.jobs.command_line import job

with job() as this:
    this.take_stages_hash_seed()
    from stagewise.jobs.fit import fit_stage

    fit_stage(this.stage)
