"""The definitions of the symbols and terms on figures, from which each page gets its note.

The words are those of `docs/reference/glossary.md`.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from qsweep.analysis.summary_table import success_of

_FORMULA = re.compile(r"(?<!\\)\$(.+?)(?<!\\)\$")
# One symbol of a formula: a letter or a command, with its star or subscript.
_SYMBOL = re.compile(r"(?:\\[a-zA-Z]+|[a-zA-Z])(?:\^\*|_\w|_\{[^}]*\})?")


class _Definition(NamedTuple):
    """One sentence of a page's note, and the words on the page that call for it.

    Attributes:
        used: A pattern that matches the term. A symbol stands in angle brackets, as in "<d>".
        sentence: The definition.
        explained: Words that make the sentence needless, because they define the term in place.
    """

    used: str
    sentence: str
    explained: str = ""


_RECOVER = _Definition(
    "recover|converge", "A run recovers when its population loss $E$ falls below {}."
)
_TABLE = [
    _Definition(
        "teacher|student",
        "The teacher network makes the labels, and the student network is trained on them.",
    ),
    _Definition("seed", "A seed decides a run's random teacher, inputs and start."),
    _Definition("<d>", "$d$: input dimension.", "input dimension"),
    _Definition("<n>", "$n$: number of training samples.", "samples, $n$"),
    _Definition(r"<\\alpha>", r"$\alpha = n/d$: samples per dimension.", "samples per dimension"),
    _Definition("<a>", "$a = n/d^2$: sample ratio.", "samples, $a"),
    _Definition(r"<m\^\*>", "$m^*$: the teacher's width (hidden units)."),
    _Definition("<m>", "$m$: the student's width (hidden units)."),
    _Definition(r"<\\kappa\^\*>", r"$\kappa^* = m^*/d$.", r"\kappa^* = m^*/d"),
    _Definition(r"<\\kappa>", r"$\kappa = m/d$.", r"\kappa = m/d"),
    _Definition(r"<\\Delta>|\bdelta", r"$\Delta$ or delta: variance of the label noise, over $d$."),
    _Definition("<A>|eigenvalues? of the student", "$A$: the student's matrix."),
    _Definition(r"<A\^\*>", "$A^*$: the teacher's matrix."),
    _Definition(r"A\(0\)", "$A(0)$: that of the student at the start."),
    _RECOVER,
    _Definition("<E>", "$E$: population loss, half the mean squared error on fresh inputs."),
    _Definition("<E_n>", "$E_n$: training loss, the error on the $n$ training samples."),
    _Definition(r"\bmse", "mse: mean squared error of the student's matrix."),
    _Definition("overlap", "Overlap: cosine of the angle to the teacher, 1 if they are aligned."),
    _Definition("<t>|<T>", "$t$: time, the learning rate times the number of steps."),
    _Definition("<T>", "$T$: convergence time, at which a run recovers."),
    _Definition(r"\\sim 1/t\^2", r"$E \sim 1/t^2$ and “exponential” say how fast $E$ falls."),
    _Definition(
        r"<\\alpha_c>|alpha_c\b",
        r"$\alpha_c$: the $\alpha$ at which a power law fitted to convergence times is infinite.",
    ),
    _Definition(
        "<a_c>", "$a_c$: the $a$ at which a power law fitted to convergence times is infinite."
    ),
    _Definition(
        r"<\\alpha_\{1/2\}>",
        r"$\alpha_{1/2}$: the $\alpha$ at which half of the seeds recover.",
    ),
    _Definition("alpha_half", r"alpha_half: the $\alpha$ at which half of the seeds recover."),
    _Definition(r"<a_\{1/2\}>", "$a_{1/2}$: the $a$ at which half of the seeds recover."),
    _Definition("<w>", "$w$: the range over which the share rises from 1/4 to 3/4."),
    _Definition("threshold in|threshold for", "Above a threshold, most runs recover."),
    _Definition(
        "fitted threshold", "Fitted: where a power law through the convergence times is infinite."
    ),
    _Definition(
        "certifi|unique",
        "Certified: proved, without training, that only the teacher fits the data exactly.",
    ),
    _Definition(
        "least.trace", "Least trace: the teacher is the exact fit with the smallest weights."
    ),
    _Definition(r"\(A\.16\)", "(A.16): the paper's formula for where recovery begins."),
    _Definition(r"\(B\.\d\)|B\.2|Theorem 3", "Numbers such as B.2 or 3.1 refer to the paper."),
    _Definition("paper", "The paper: Sarao Mannelli, Vanden-Eijnden and Zdeborová (2020)."),
    _Definition("conjecture", "Our conjecture: an unproven formula for the threshold."),
    _Definition(
        "statistical dimension", "Statistical dimension: the threshold for Gaussian measurements."
    ),
    _Definition("finite-size", "Finite-size form: a law for how the threshold nears its limit."),
    _Definition("normal law", "Normal law: the Gaussian distribution function."),
    _Definition("its interval|their intervals", "Intervals are confidence intervals."),
    _Definition("diverged", "Diverged: the weights blew up."),
    _Definition("stalled", "Stalled: at rest without fitting the data."),
    _Definition("overfit", "Overfit: a wrong matrix fits the data."),
    _Definition("trapped", "Trapped: runs stall in local minima."),
    _Definition("unfinished", "Unfinished: the budget of steps ran out."),
    _Definition("unstable runs", "Unstable runs oscillated or blew up."),
    _Definition("Hessian", "Hessian: the second derivatives of the training loss."),
    _Definition("population flow", "Population flow: training on infinitely many samples."),
    _Definition("Bayes", "Bayes-optimal: the best that any method can do."),
    _Definition("minimiser", "Minimiser: the student with the least training loss and penalty."),
    _Definition("interpolation", "Interpolation threshold: the student can just fit the noise."),
    _Definition("nullcline", "On its nullcline, an eigenvalue does not change."),
    _Definition(r"<\\lambda>", r"$\lambda$: the eigenvalue of $A$ along the teacher."),
    _Definition(r"<\\epsilon>", r"$\epsilon$: its other eigenvalues."),
    _Definition("<t_0>", r"$t_0$: when $\lambda$ is lowest. $t_J$: how long it takes to rebound."),
    _Definition("weight_decay", "weight_decay: strength of the penalty on large weights."),
    _Definition("init_scale", "init_scale: size of the starting weights."),
    _Definition("label_noise", "label_noise: standard deviation of the noise on the labels."),
    _Definition("spectrum_exponent", "spectrum_exponent: how fast the teacher's eigenvalues fall."),
    _Definition("temperature", "temperature: strength of the noise that is added to the weights."),
    _Definition(r"\binit\b", "init: how the starting weights are chosen."),
    _Definition(r"\bstarts\b", "starts: number of students that are averaged."),
    _Definition("sensing|rank-one", "Sensing: what one sample measures of a matrix."),
    _Definition(r"\bgoe\b|GOE", "GOE: random symmetric Gaussian matrices."),
    _Definition(r"\bgd\b", "gd: gradient descent."),
    _Definition(r"\bsgd\b", "sgd: stochastic gradient descent."),
    _Definition(r"\berm\b", "erm: finds the minimum of the training loss directly."),
    _Definition(r"\bamp\b", "amp: approximate message passing."),
]


def loss_threshold(groups: pd.DataFrame) -> str:
    """Return, as a formula, the loss below which the runs of `groups` recover.

    `groups` holds rows of the `thresholds` table. If they share no such loss, the result is words.
    """
    levels = {level for level in groups.get("threshold", ()) if level > 0}
    if len(levels) != 1:
        return "the loss threshold"
    digits, power = f"{levels.pop():e}".split("e")
    factor = rf"{float(digits):g} \times " * (float(digits) != 1)
    return f"${factor}10^{{{int(power)}}}$"


def _searchable(text: str) -> str:
    """Return `text`, followed by each symbol of its formulas in angle brackets."""
    symbols = _SYMBOL.findall(" ".join(_FORMULA.findall(text)))
    return " ".join([*text.split(), *(f"<{symbol}>" for symbol in symbols)])


def note(texts: Iterable[str], groups: pd.DataFrame | None) -> str:
    """Return the sentences that define the terms in `texts`, and the terms in those sentences.

    `groups` holds the page's rows of the `thresholds` table. It is None for a user's own table of
    times, whose test of recovery is not known.
    """
    page = words = " ".join(map(_searchable, texts))
    sentences = {
        entry: entry.sentence for entry in _TABLE if entry is not _RECOVER or groups is not None
    }
    if groups is not None:
        sentences[_RECOVER] = _RECOVER.sentence.format(loss_threshold(groups))
        if success := success_of(groups):
            sentences[_RECOVER] = f"A run counts as recovered if it ends with {success}."
    chosen: list[str] = []
    while chosen != (
        needed := [
            sentence
            for entry, sentence in sentences.items()
            if re.search(entry.used, words) and not (entry.explained and entry.explained in page)
        ]
    ):
        chosen = needed
        words = " ".join([page, *map(_searchable, chosen)])
    return " ".join(chosen)
