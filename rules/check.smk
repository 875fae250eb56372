rule check:
    """Import every stage's targets and check their arguments, before anything trains."""
    output:
        touch(experiment.check_marker),
    log:
        experiment.check_log,
    retries: 0
    localrule: True
    conda:
        experiment.environment(experiment.plan.stages[0])
    params:
        command=experiment.command("check"),
    shell:
        "{params.command} 2>&1 | tee {log:q} >&2"
