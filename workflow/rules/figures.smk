# The rules that draw figures: each one's category in Snakemake's report, and words for its message.
DRAWING = {
    "figures": ("Figures", "the phase diagram and the other figures, and writing the page and the summary"),
    "paper_figures": ("The paper", "the paper's figures"),
    "extensive_figures": ("Extensive width", "the figures of extensive width"),
}

for name, (category, what) in DRAWING.items():

    rule:
        name:
            name
        input:
            inputs_of(name, "aggregate", "fit"),
        output:
            outputs_of(name, category),
        log:
            LOGS / f"{name}.log",
        threads: PLACE.report_cores
        resources:
            mem_mb=PLACE.megabytes,
            runtime=PLACE.minutes,
        params:
            stage=STAGE,
            name=name,
            folder=lambda wildcards: OUTPUT,
        message:
            f"Drawing {what}"
        shell:
            "{params.stage} --log {log:q} report -- {params.folder:q} {params.name} {threads}"


# Draws one figure that the user asks for by file name, unless that figure is known to be up to
# date. This rule runs after the rule that usually draws the figure. If the figure has nothing to
# show, it gets a page that says so.
rule figure:
    input:
        lambda wildcards: LAUNCH.files(RULE_OF[wildcards.figure])[:1],
    output:
        OUTPUT / "figures" / "{figure}.pdf",
    log:
        LOGS / "figure-{figure}.log",
    wildcard_constraints:
        figure="|".join(RULE_OF),
    resources:
        mem_mb=PLACE.megabytes,
        runtime=PLACE.minutes,
    params:
        stage=STAGE,
        folder=lambda wildcards: OUTPUT,
    message:
        "Drawing {wildcards.figure}"
    shell:
        "{params.stage} --log {log:q} report -- {params.folder:q} {wildcards.figure} 1"


ruleorder: figures > paper_figures > extensive_figures > figure
