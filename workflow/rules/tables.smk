rule aggregate:
    input:
        WORK / "study.json",
    output:
        OUTPUT / "runs.parquet",
        OUTPUT / "curves.parquet",
        OUTPUT / "certificates.parquet",
    log:
        LOGS / "aggregate.log",
    localrule: True
    conda:
        "../envs/qsweep.yaml"
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Gathering the runs into tables"
    shell:
        "{params.stage} --log {log:q} aggregate -- {params.folder:q} {input:q}"


rule fit:
    input:
        OUTPUT / "runs.parquet",
        OUTPUT / "certificates.parquet",
        settings=WORK / "fit.json",
    output:
        OUTPUT / "thresholds.parquet",
        OUTPUT / "cells.parquet",
        OUTPUT / "limits.parquet",
        report(OUTPUT / "thresholds.csv", "../report/thresholds.rst", category="Tables"),
    log:
        LOGS / "fit.log",
    localrule: True
    conda:
        "../envs/qsweep.yaml"
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Fitting the thresholds"
    shell:
        "{params.stage} --log {log:q} fit -- {params.folder:q} {input.settings:q}"


rule summary:
    input:
        rules.fit.output,
        OUTPUT / "runs.parquet",
        OUTPUT / "certificates.parquet",
    output:
        report(OUTPUT / "summary.md", "../report/summary.rst", category="Tables"),
        closing=WORK / "closing.txt",
    log:
        LOGS / "summary.log",
    localrule: True
    conda:
        "../envs/qsweep.yaml"
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Writing the summary"
    shell:
        "{params.stage} --log {log:q} summary -- {params.folder:q} {output.closing:q}"
