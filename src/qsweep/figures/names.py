"""The names of the figures, by the rule that draws them. This imports no Matplotlib."""

PAPER_FIGURES = ("figure_1", *(f"figure_b{k}" for k in range(1, 8)), "threshold_against_d")
FIGURES = {
    "figures": (
        *("extrapolation", "recovery", "final_loss", "limit", "collapse"),
        *("losses", "final_spectrum", "trajectories", "scaling", "landscape"),
    ),
    "paper_figures": PAPER_FIGURES,
    "extensive_figures": (
        "mse",
        "double_descent",
        "spectrum",
        "width",
        "recovery_threshold",
        "starts",
    ),
}
RULE_OF = {name: rule for rule, names in FIGURES.items() for name in names}
