# Results go to the store, which is no rule's output: Snakemake deletes those on failure.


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


rule train:
    input:
        lambda wildcards: [LAUNCH.folder / f"{name}.compiled" for name in LAUNCH.kernels],
    output:
        touch(WORK / "{launch}" / "{job,[0-9]+}.done"),
    log:
        WORK / "{launch}" / "{job}.log",  # of one attempt: Snakemake deletes it before the next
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


# A rule of its own, so that a profile can give these jobs another partition.
use rule train as train_on_gpu with:
    input:
        [],
    output:
        touch(WORK / "{launch}" / "{job,[0-9]+}.gpu.done"),
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
        gpu=1,


# A search for a precision chooses its next runs once those of a round are stored. Each round has a
# `launch` of its own. Fixed grids are all in the first, and without a search this rule is not used.
checkpoint search:
    input:
        lambda wildcards: LAUNCH.done_files(wildcards.launch),
    output:
        touch(WORK / "{launch}" / "searched"),
    localrule: True
    message:
        "Choosing the next runs"
