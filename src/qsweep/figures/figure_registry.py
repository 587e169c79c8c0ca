"""The names of the figures, by the rule that draws them. This imports no Matplotlib."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qsweep.figures.page_layout import Sheet
    from qsweep.store.results import Results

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


def sheet(name: str, results: "Results") -> "Sheet":
    """It has no drawings if there is nothing to show."""
    if RULE_OF.get(name) == "paper_figures":
        from qsweep.figures import paper_figures

        return paper_figures.sheet(name, results)
    if RULE_OF.get(name) == "extensive_figures":
        from qsweep.figures import extensive_figures

        return extensive_figures.sheet(name, results)
    from qsweep.figures import standard_figures

    return standard_figures.sheet(name, results)
