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


rule fit:
    input:
        inputs_of("fit", "aggregate"),
    output:
        outputs_of("fit", "Tables"),
    log:
        LOGS / "fit.log",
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
        "{params.stage} --log {log:q} fit -- {params.folder:q} {params.settings:q}"


rule summary:
    input:
        inputs_of("summary", "aggregate", "fit"),
    output:
        outputs_of("summary", "Tables"),
    log:
        LOGS / "summary.log",
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Writing the summary"
    shell:
        "{params.stage} --log {log:q} report -- {params.folder:q} summary"
