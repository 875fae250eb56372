rule check:
    output:
        touch(experiment.check_marker),
    log:
        experiment.check_log,
    retries: 0
    localrule: True
    conda:
        experiment.environment(experiment.plan.first_stage)
    params:
        command=experiment.command("check"),
        copy_to_log=experiment.through_log(experiment.check_log),
    shell:
        "{params.command} {params.copy_to_log}"


experiment.snakemake.describe_rule(
    "check", "Import every stage's targets and check their arguments, before anything trains."
)
