# Each rule here exists only while its output is out of date; see qsweep.sweep.launch.

if "study" in LAUNCH.drafts:

    rule record_study:
        input:
            draft=LAUNCH.drafts["study"],
            jobs=[
                WORK / LAUNCH.name / f"{job}.done" for job in range(1, len(LAUNCH.jobs) + 1)
            ],
        output:
            WORK / "study.json",
        log:
            LOGS / "record_study.log",
        localrule: True
        conda:
            "../envs/qsweep.yaml"
        message:
            "All runs are stored"
        shell:
            "cp -- {input.draft:q} {output:q} 2> {log:q}"


if "fit" in LAUNCH.drafts:

    rule record_fit:
        input:
            LAUNCH.drafts["fit"],
        output:
            WORK / "fit.json",
        log:
            LOGS / "record_fit.log",
        localrule: True
        conda:
            "../envs/qsweep.yaml"
        message:
            "Recording the settings of the fit"
        shell:
            "cp -- {input:q} {output:q} 2> {log:q}"


if "plan" in LAUNCH.drafts:

    rule record_plan:
        input:
            LAUNCH.drafts["plan"],
        output:
            WORK / LAUNCH.name / "plan.zip",
        log:
            LOGS / "record_plan.log",
        localrule: True
        conda:
            "../envs/qsweep.yaml"
        message:
            f"Planned {len(LAUNCH.jobs)} jobs"
        shell:
            "cp -- {input:q} {output:q} 2> {log:q}"
