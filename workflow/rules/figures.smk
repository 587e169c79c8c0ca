rule phase_diagram:
    input:
        inputs_of("phase_diagram", "fit"),
    output:
        outputs_of("phase_diagram", "Figures"),
    log:
        LOGS / "phase_diagram.log",
    localrule: True
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing the phase diagram"
    shell:
        "{params.stage} --log {log:q} report -- {params.folder:q} phase_diagram"


rule figures:
    input:
        inputs_of("figures", "fit"),
    output:
        outputs_of("figures", "Figures"),
    log:
        LOGS / "figures.log",
    localrule: True
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing the other figures"
    shell:
        "{params.stage} --log {log:q} report -- {params.folder:q} figures"


rule trajectories:
    input:
        inputs_of("trajectories", "aggregate", "fit"),
    output:
        outputs_of("trajectories", "Figures"),
    log:
        LOGS / "trajectories.log",
    localrule: True
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing what was recorded"
    shell:
        "{params.stage} --log {log:q} report -- {params.folder:q} trajectories"


rule paper_figures:
    input:
        inputs_of("paper_figures", "aggregate", "fit"),
    output:
        outputs_of("paper_figures", "The paper"),
    log:
        LOGS / "paper_figures.log",
    localrule: True
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing the paper's figures"
    shell:
        "{params.stage} --log {log:q} report -- {params.folder:q} paper_figures"


rule extensive_figures:
    input:
        inputs_of("extensive_figures", "aggregate", "fit"),
    output:
        outputs_of("extensive_figures", "Extensive width"),
    log:
        LOGS / "extensive_figures.log",
    localrule: True
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing the figures of extensive width"
    shell:
        "{params.stage} --log {log:q} report -- {params.folder:q} extensive_figures"
