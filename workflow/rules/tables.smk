# Gathers the study's results from the store into the tables of runs, curves, certificates and
# trajectories.
rule aggregate:
    input:
        all_jobs,
    output:
        outputs_of("aggregate"),
    log:
        LOGS / "aggregate.log",
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
        study=lambda wildcards: LAUNCH.study_file,
    message:
        "Gathering the runs into tables"
    shell:
        "{params.stage} --log {log:q} aggregate -- {params.folder:q} {params.study:q}"


# Estimates the recovery thresholds, and writes the tables of thresholds, cells and limits.
rule fit:
    input:
        inputs_of("fit", "aggregate"),
    output:
        outputs_of("fit", "Tables"),
    log:
        LOGS / "fit.log",
    threads: PLACE.report_cores
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
        settings=lambda wildcards: LAUNCH.folder / "fit.json",
    message:
        "Fitting the thresholds"
    shell:
        "{params.stage} --log {log:q} fit -- {params.folder:q} {params.settings:q} {threads}"
