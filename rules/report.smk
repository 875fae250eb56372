rule report:
    input:
        experiment.report_inputs,
    output:
        report(experiment.report_folder / "report.html", category="Run", labels={"result": "report"}),
        report(experiment.report_folder / "summary.csv", category="Run", labels={"result": "summary"}),
    log:
        experiment.report_folder / "report.log",
    localrule: True
    conda:
        experiment.environment(experiment.plan.first_stage)
    params:
        command=experiment.command("report"),
    shell:
        "{params.command} 2>&1 | tee {log:q} >&2"


experiment.snakemake.describe_rule("report", "Compare the stages and variants, in one page and one table.")
