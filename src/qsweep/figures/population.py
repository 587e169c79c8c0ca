"""The paper's figures of the population flow, which need no runs: B.6 and B.7."""

import functools
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes

from qsweep._util.array_types import Array
from qsweep.figures import style
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.theory.lotka_volterra import LotkaVolterra
from qsweep.theory.population import late_loss


def _pair(draw: Callable[..., list[style.Key]], d: int) -> Sheet:
    """Two views of the flow for one hidden unit in the teacher."""
    draw = functools.partial(draw, system=LotkaVolterra(d, 1))
    title = f"$d$ = {d}, $m^*$ = 1"
    return Sheet([Drawing(title, functools.partial(draw, second=k)) for k in (False, True)])


def _portrait(axes: Axes, system: LotkaVolterra, second: bool) -> list[style.Key]:
    path = system.solve(np.concatenate([[0], np.geomspace(1e-4, 1e3, 500)]))
    signal = np.concatenate([np.geomspace(1e-2, 0.9, 100), 1 - np.geomspace(0.1, 1e-5, 100)])
    field: style.Look = {"color": "0.7", "linewidth": 0.5, "arrowsize": 0.6, "density": 0.9}
    if second:
        x, y = np.meshgrid(np.linspace(-1.5, 0.2, 80), np.linspace(-3, 0.1, 80))
        axes.streamplot(x, y, *system.growth(10**x, 10**y), **field)
        axes.set(xlabel=r"$\log_{10}\lambda$", ylabel=r"$\log_{10}\epsilon$")
        axes.set(xlim=(-1.5, 0.2), ylim=(-3, 0.1))
    else:
        x, y = np.meshgrid(np.linspace(0, 1.2, 80), np.linspace(0, 1.05, 80))
        axes.streamplot(x, y, *(system.growth(x, y) * [x, y]), **field)
        axes.set(xlabel=r"$\lambda$", ylabel=r"$\epsilon$", xlim=(-0.03, 1.2), ylim=(-0.03, 1.05))
    scale: Callable[[Array], Array] = np.log10 if second else np.asarray
    one, other = scale(system.nullclines(signal))
    handles = [
        *axes.plot(*scale(path.T), color=style.BLUE, lw=2, label="solution from (1, 1)"),
        *axes.plot(scale(signal), one, "--", c=style.VERMILION, label=r"$\lambda$-nullcline"),
        *axes.plot(scale(signal), other, "-.", c=style.ORANGE, label=r"$\epsilon$-nullcline"),
        style.key("flow", color="0.7", lw=0.5),
    ]
    if not second:
        points = system.fixed_points()
        handles += axes.plot(*points[:2].T, "ko", mfc="white", ms=5, label="unstable fixed point")
        handles += axes.plot(*points[2], "ko", ms=5, label="stable fixed point")
    return handles


def _against_time(axes: Axes, system: LotkaVolterra, second: bool) -> list[style.Key]:
    times = np.geomspace(1e-5, 1e3, 600)
    signal, rest = system.solve(times).T
    dip, back = system.dip_time(), system.dip_time() + system.jump_time()
    early, late, after = times[times < 30], times[times > back], times[times > dip]
    exact = {"lw": 2.5, "alpha": 0.6}
    if second:
        before = times[times < dip]
        handles = axes.loglog(times, system.loss(signal, rest), c=style.GREEN, label="$E$", **exact)
        axes.plot(before, system.loss(*[system.early_rest(before)] * 2), "k:")
        axes.plot(late, late_loss(system.d, system.m_star, late), "k--", lw=0.9)
    else:
        logistic = system.logistic_signal(after)
        handles = [
            *axes.loglog(times, signal, color=style.BLUE, label=r"$\lambda$", **exact),
            *axes.loglog(times, rest, color=style.ORANGE, label=r"$\epsilon$", **exact),
            *axes.plot(after, logistic, "k-.", lw=0.9, label="logistic law (B.5)"),
            *axes.plot(early, system.early_rest(early), "k:", label="early law (B.3)"),
            *axes.plot(late, system.late_rest(late), "k--", lw=0.9, label="late law"),
        ]
    axes.set(xlabel="time, $t$", ylabel="population loss, $E$" if second else "eigenvalues of $A$")
    axes.axvline(dip, color="0.6", lw=0.7)
    return [*handles, axes.axvline(back, color="0.6", lw=0.7, label="$t_0$ and $t_0 + t_J$")]


def phase_portrait() -> Sheet:
    return _pair(_portrait, d=16)


def eigenvalues() -> Sheet:
    return _pair(_against_time, d=512)
