def flagged_output(job):
    """Return the job's output, flagged as a directory or for Snakemake's own report."""
    if job.spec.output_is_folder:
        return directory(job.output)
    if job.spec.report_label:
        return report(job.output, category=job.owner.key, labels={"result": job.spec.report_label})
    return job.output


for job in experiment.jobs:
    request = job.resource_request()

    rule:
        name:
            job.rule
        input:
            experiment.inputs(job),
        output:
            flagged_output(job),
        log:
            job.log,
        retries: job.spec.retries
        localrule: job.is_local
        conda:
            experiment.environment(job.owner)
        threads: request.threads
        resources:
            **request.resources,
        params:
            command=experiment.command(job.kind, job),
            copy_to_log=experiment.copy_to_log(job),
        shell:
            "exec {params.command} --threads {threads} {params.copy_to_log}"

    experiment.snakemake.describe_rule(job.rule, job.spec.summary)
