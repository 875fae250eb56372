rule link_result_file:
    """Link a file that one of your own rules requests with result_file."""
    input:
        experiment.link_inputs,
    output:
        experiment.files.links / "{file}",
    localrule: True
    params:
        real_file=lambda wildcards: str(experiment.files.real_file(wildcards.file)),
    shell:
        "ls {params.real_file:q} > /dev/null && ln -sfr {params.real_file:q} {output:q}"
