# The rules that compute runs and certificates. Their outputs are only marker files. The results go
# to the store, which is no rule's output, because Snakemake deletes the outputs of a failed job.


# Compiles one set of kernels into the cache, so that the training jobs need not each compile it.
rule compile:
    output:
        touch(WORK / "{launch}" / "{kernels}.compiled"),
    log:
        LOGS / "{launch}" / "compile-{kernels}.log",
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
    params:
        stage=STAGE,
    message:
        "Compiling the kernels of {wildcards.kernels}, unless this kind of CPU has them already"
    shell:
        "{params.stage} --log {log:q} compile {wildcards.kernels:q}"


# Computes the runs and certificates of one job in the plan.
rule train:
    input:
        lambda wildcards: [LAUNCH.folder / f"{name}.compiled" for name in LAUNCH.kernels],
    output:
        touch(WORK / "{launch}" / "{job,[0-9]+}.done"),
    log:
        WORK / "{launch}" / "{job}.log",  # deleted before each attempt, unlike the log `kept`
    threads: lambda wildcards: LAUNCH.job(wildcards).threads
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
        kept=lambda wildcards: LOGS / wildcards.launch / f"job-{wildcards.job}.log",
        plan=lambda wildcards: WORK / wildcards.launch / "plan.zip",
    message:
        "Starting job {wildcards.job}"
    shell:
        "{params.stage} --log {log:q} --log {params.kept:q} train -- {params.folder:q} "
        "{params.plan:q} {wildcards.job} {threads}"


# The jobs that use a GPU have a rule of their own, so that a profile can give them another
# partition.
use rule train as train_on_gpu with:
    input:
        [],
    output:
        touch(WORK / "{launch}" / "{job,[0-9]+}.gpu.done"),
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
        gpu=1,


# Marks a round of jobs as finished, so that an adaptive search (a sweep entry with `precision`) can
# choose its next runs from the stored results. Each round has its own value of the wildcard
# `launch`. Fixed grids all run in the first round. Without a search, this rule is not used.
checkpoint search:
    input:
        lambda wildcards: LAUNCH.done_files(wildcards.launch),
    output:
        touch(WORK / "{launch}" / "searched"),
    localrule: True
    message:
        "Choosing the next runs"
