"""The paper's figures of the population flow, which need no runs: B.6 and B.7."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qsweep.figures import style
from qsweep.theory.lotka_volterra import LotkaVolterra
from qsweep.theory.population import late_loss


def phase_portrait(d: int = 16, m_star: int = 1) -> Figure:
    system = LotkaVolterra(d, m_star)
    path = system.solve(np.concatenate([[0], np.geomspace(1e-4, 1e3, 500)]))
    figure, (linear, logarithmic) = style.grid(2)
    signal = np.concatenate([np.geomspace(1e-2, 0.9, 100), 1 - np.geomspace(0.1, 1e-5, 100)])
    field = {"color": "0.7", "linewidth": 0.5, "arrowsize": 0.6, "density": 0.9}

    x, y = np.meshgrid(np.linspace(0, 1.2, 80), np.linspace(0, 1.05, 80))
    linear.streamplot(x, y, *(system.growth(x, y) * [x, y]), **field)
    linear.set(xlabel=r"$\lambda$", ylabel=r"$\epsilon$", xlim=(-0.03, 1.2), ylim=(-0.03, 1.05))
    x, y = np.meshgrid(np.linspace(-1.5, 0.2, 80), np.linspace(-3, 0.1, 80))
    logarithmic.streamplot(x, y, *system.growth(10**x, 10**y), **field)
    logarithmic.set(xlabel=r"$\log_{10}\lambda$", ylabel=r"$\log_{10}\epsilon$")
    logarithmic.set(xlim=(-1.5, 0.2), ylim=(-3, 0.1))

    views: list[tuple[Any, Any]] = [(linear, np.asarray), (logarithmic, np.log10)]
    for axes, scale in views:
        first, second = scale(system.nullclines(signal))
        handles = [
            *axes.plot(*scale(path.T), color=style.BLUE, lw=2, label="solution from (1, 1)"),
            *axes.plot(scale(signal), first, "--", c=style.VERMILION, label=r"$\lambda$-nullcline"),
            *axes.plot(scale(signal), second, "-.", c=style.ORANGE, label=r"$\epsilon$-nullcline"),
        ]
        axes.set_title(f"$d$ = {d}, $m^*$ = {m_star}")
    points = system.fixed_points()
    handles += linear.plot(*points[:2].T, "ko", mfc="white", ms=5, label="unstable fixed point")
    handles += linear.plot(*points[2], "ko", ms=5, label="stable fixed point")
    style.explain(figure, [*handles, style.key("flow", color="0.7", lw=0.5)])
    return figure


def eigenvalues(d: int = 512, m_star: int = 1) -> Figure:
    system = LotkaVolterra(d, m_star)
    times = np.geomspace(1e-5, 1e3, 600)
    signal, rest = system.solve(times).T
    dip, back = system.dip_time(), system.dip_time() + system.jump_time()
    early, late, after = times[times < 30], times[times > back], times[times > dip]
    figure, (left, right) = style.grid(2)
    exact = {"lw": 2.5, "alpha": 0.6}
    handles = [
        *left.loglog(times, signal, color=style.BLUE, label=r"$\lambda$", **exact),
        *left.loglog(times, rest, color=style.ORANGE, label=r"$\epsilon$", **exact),
        *right.loglog(times, system.loss(signal, rest), color=style.GREEN, label="$E$", **exact),
        *left.plot(after, system.logistic_signal(after), "k-.", lw=0.9, label="logistic law (B.5)"),
        *left.plot(early, system.early_rest(early), "k:", label="early law (B.3)"),
        *left.plot(late, system.late_rest(late), "k--", lw=0.9, label="late law"),
    ]
    before = times[times < dip]
    right.plot(before, system.loss(*[system.early_rest(before)] * 2), "k:")
    right.plot(late, late_loss(d, m_star, late), "k--", lw=0.9)
    for axes, label in [(left, "eigenvalues of $A$"), (right, "population loss, $E$")]:
        axes.set(xlabel="time, $t$", ylabel=label, title=f"$d$ = {d}, $m^*$ = {m_star}")
        axes.axvline(dip, color="0.6", lw=0.7)
        line = axes.axvline(back, color="0.6", lw=0.7, label="$t_0$ and $t_0 + t_J$")
    style.explain(figure, [*handles, line])
    return figure
