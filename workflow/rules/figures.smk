rule phase_diagram:
    input:
        rules.fit.output,
    output:
        report(OUTPUT / "phase_diagram.pdf", "../report/phase_diagram.rst", category="Figures"),
    log:
        LOGS / "phase_diagram.log",
    localrule: True
    conda:
        "../envs/qsweep.yaml"
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing the phase diagram"
    shell:
        "{params.stage} --log {log:q} draw -- {params.folder:q} phase_diagram"


rule figures:
    input:
        rules.fit.output,
    output:
        [
            report(
                OUTPUT / "figures" / f"{name}.pdf",
                f"../report/{name}.rst",
                category="Figures",
            )
            for name in FIGURES
        ],
    log:
        LOGS / "figures.log",
    localrule: True
    conda:
        "../envs/qsweep.yaml"
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing the other figures"
    shell:
        "{params.stage} --log {log:q} draw -- {params.folder:q} figures"


if LAUNCH.paper_figures:

    rule paper_figures:
        input:
            rules.fit.output,
            rules.aggregate.output,
        output:
            [
                report(
                    OUTPUT / "figures" / f"{name}.pdf",
                    f"../report/{name}.rst",
                    category="The paper",
                )
                for name in LAUNCH.paper_figures
            ],
        log:
            LOGS / "paper_figures.log",
        localrule: True
        conda:
            "../envs/qsweep.yaml"
        params:
            stage=STAGE,
            folder=lambda wildcards: OUTPUT,
        message:
            "Drawing the paper's figures"
        shell:
            "{params.stage} --log {log:q} draw -- {params.folder:q} paper_figures"
