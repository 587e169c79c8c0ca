# Results go to the store, which is no rule's output: Snakemake deletes those on failure.


rule compile:
    input:
        WORK / "{launch}" / "plan.zip",
    output:
        touch(WORK / "{launch}" / "compiled"),
    log:
        LOGS / "{launch}" / "compile.log",
    localrule: True
    conda:
        "../envs/qsweep.yaml"
    params:
        stage=STAGE,
    message:
        "Loading the kernels; compiling them takes about a minute, the first time only"
    shell:
        "{params.stage} --log {log:q} compile"


rule train:
    input:
        plan=WORK / "{launch}" / "plan.zip",
        kernels=[WORK / "{launch}" / "compiled"] if LAUNCH.trains else [],
    output:
        touch(WORK / "{launch}" / "{job,[0-9]+}.done"),
    log:
        LOGS / "{launch}" / "job-{job}.log",
    conda:
        "../envs/qsweep.yaml"
    threads: lambda wildcards: LAUNCH.job(wildcards).threads
    resources:
        mem_mb=lambda wildcards, attempt: LAUNCH.job(wildcards).megabytes(attempt),
        runtime=lambda wildcards, attempt: LAUNCH.job(wildcards).minutes(attempt),
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Starting job {wildcards.job}"
    shell:
        "exec {params.stage} --log {log:q} train -- {params.folder:q} {input.plan:q} "
        "{wildcards.job} {threads}"
