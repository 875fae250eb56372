for node in experiment.choice_nodes.values():

    rule:
        name:
            node.rule
        input:
            experiment.choice_inputs(node),
        output:
            node.output,
        log:
            node.log,
        retries: 0
        localrule: True
        conda:
            experiment.environment(experiment.plan.first_stage)
        params:
            command=experiment.choice_command(node),
            copy_to_log=experiment.through_log(node.log),
        shell:
            "{params.command} {params.copy_to_log}"

    experiment.snakemake.describe_rule(node.rule, node.summary)
