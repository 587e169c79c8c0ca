# Results go to the store, which is no rule's output: Snakemake deletes those on failure.


rule compile:
    output:
        touch(WORK / "{launch}" / "{kernels}.compiled"),
    log:
        LOGS / "{launch}" / "compile-{kernels}.log",
    localrule: True
    params:
        stage=STAGE,
    message:
        "Loading the kernels of {wildcards.kernels}; compiling them takes about a minute, the first time only"
    shell:
        "{params.stage} --log {log:q} compile {wildcards.kernels:q}"


rule train:
    input:
        lambda wildcards: [WORK / wildcards.launch / f"{name}.compiled" for name in LAUNCH.kernels],
    output:
        touch(WORK / "{launch}" / "{job,[0-9]+}.done"),
    log:
        LOGS / "{launch}" / "job-{job}.log",
    threads: lambda wildcards: LAUNCH.job(wildcards).threads
    resources:
        mem_mb=lambda wildcards, attempt: LAUNCH.job(wildcards).megabytes(attempt),
        runtime=lambda wildcards, attempt: LAUNCH.job(wildcards).minutes(attempt),
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
        plan=lambda wildcards: WORK / wildcards.launch / "plan.zip",
    message:
        "Starting job {wildcards.job}"
    shell:
        "exec {params.stage} --log {log:q} train -- {params.folder:q} {params.plan:q} "
        "{wildcards.job} {threads}"
