"""Large runs and certificates on a card, beside the CPU and PyTorch's own L-BFGS.

`python -m benchmarks.gpu PART…` runs some of its parts. Times are wall times, without the draw.
"""

import functools
import sys
import time

import numpy as np
import torch

import qsweep
from benchmarks.timing import report, timed
from qsweep._util.cores_and_memory import available_cores, blas_threads
from qsweep.devices.device_selection import choose_device
from qsweep.engines.settings import Training
from qsweep.engines.training.trainer import Trainer

CARD, DECAY = torch.device("cuda"), 0.2


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


@functools.cache
def drawn(d):
    return qsweep.Instance.draw(d, d // 2, round(0.3 * d * d), sensing="centred")


def train(d, engine="erm", device=CARD, **budget):
    return qsweep.train(drawn(d), engine, device=device, weight_decay=DECAY, **budget)


def peak_gigabytes():
    peak = torch.cuda.max_memory_allocated() / 1e9
    torch.cuda.reset_peak_memory_stats()
    return f"{peak:.1f}"


def minimiser(sizes=(100, 200, 400, 1000, 2000)):
    rows = []
    for d in sizes:
        drawing, _ = timed(drawn, d)
        peak_gigabytes()
        times, runs = zip(*(timed(train, d) for _ in range(2)), strict=True)
        assert runs[0].optimal
        both = " and ".join(f"{seconds:.2f}" for seconds in times)
        cells = [both, int(runs[0].final_time), f"{runs[0].mse:.8f}", peak_gigabytes()]
        rows.append([d, *cells, f"{drawing:.1f}"])
    report("erm", ["d", "s, twice", "iterations", "mse", "GB", "s to draw"], rows)


def flow(sizes=(400, 1000)):
    rows = []
    for d in sizes:
        drawn(d)
        seconds, run = timed(train, d, "flow", max_time=100)
        rows.append([d, f"{seconds:.2f}", f"{run.mse:.8f}"])
    report("The flow, up to t = 100", ["d", "s", "mse"], rows)


def message_passing(sizes=(400, 1000)):
    rows = []
    for d in sizes:
        seconds, run = timed(qsweep.train, drawn(d), "amp", device=CARD)
        rows.append([d, f"{seconds:.2f}", int(run.final_time), f"{run.mse:.8f}"])
    report("amp", ["d", "s", "rounds", "mse"], rows)


def own_path(instance):
    """The weights after each iteration, by when they were reached."""
    training = Training(engine="erm", weight_decay=DECAY)
    trainer = Trainer(instance, training, device=choose_device(CARD))
    path = [(now(), trainer.task.weights.clone())]
    while trainer.advance() is None:
        path.append((now(), trainer.task.weights.clone()))
    return path


def peers_path(instance, labels):
    """Every point at which it takes a gradient counts as reached, before that is taken."""
    inputs, labels = (
        torch.tensor(array, device=CARD).float() for array in (instance.inputs, labels)
    )
    weights, path = torch.eye(instance.d, device=CARD, requires_grad=True), []
    tolerances = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    solver = torch.optim.LBFGS([weights], max_iter=200, history_size=10, **tolerances)

    def objective():
        path.append((now(), weights.detach().clone()))
        solver.zero_grad()
        trace = weights.square().sum()
        residuals = labels - (inputs @ weights.T).square().sum(1) + trace
        value = residuals.square().mean() / 2 + DECAY * trace
        value.backward()
        return value

    solver.step(objective)
    return path


def peer(d=1000):
    instance = drawn(d)
    peers_path(drawn(100), drawn(100).labels)  # loads its kernels
    truth = torch.tensor(train(d).student, device=CARD)
    unit = (truth - torch.tensor(instance.teacher, device=CARD)).norm()
    times, distances = [], []
    for solve in (own_path, functools.partial(peers_path, labels=instance.labels)):
        began = now()
        stamps, points = zip(*solve(instance), strict=True)
        times.append(np.array(stamps) - began)
        students = (weights.double().T @ weights.double() for weights in points)
        distances.append(np.array([float((a - truth).norm() / unit) for a in students]))
    rows = []
    for goal in (1e-1, 1e-2, distances[1].min()):
        if goal >= distances[1].min():
            whole = [t[np.argmax(far <= goal)] for t, far in zip(times, distances, strict=True)]
            solving = [seconds - t[0] for seconds, t in zip(whole, times, strict=True)]
            cells = [f"{a:.2f} s, {b:.2f} s, {b / a:.1f}×" for a, b in (solving, whole)]
            rows.append([f"{goal:.1e}", *cells])
    header = ["distance", "with the inputs on the card", "with their upload"]
    report(f"erm, torch.optim.LBFGS and their ratio, at d = {d}", header, rows)


def threshold(d, seed, device):
    instance = qsweep.Instance.draw(d, 1, 4 * d, seed)
    return timed(qsweep.unique_threshold, instance, device=device)


def certificate(sizes=(512, 1024, 2048, 4096)):
    rows = []
    for d in sizes:
        peak_gigabytes()
        seconds, n = threshold(d, 0, CARD)
        rows.append([d, n, f"{seconds:.1f}", peak_gigabytes()])
    report("Seed 0's certified threshold, at m* = 1", ["d", "n", "s", "GB"], rows)


def same_thresholds():
    rows = []
    for d, seed in [(64, 0), (128, 0), *((256, seed) for seed in range(6))]:
        (card, n), (cpu, expected) = (threshold(d, seed, device) for device in (CARD, "cpu"))
        assert n == expected
        rows.append([d, seed, n, f"{card:.2f}", f"{cpu:.2f}"])
    report("The same thresholds", ["d", "seed", "n on both", "card s", "one core s"], rows)


def same_students(cases=(("erm", 100), ("erm", 200), ("flow", 400), ("erm", 1000))):
    rows = []
    for engine, d in cases:
        budget = {"max_time": 100} if engine == "flow" else {}
        card = train(d, engine, **budget)
        with blas_threads(available_cores()):
            seconds, cpu = timed(train, d, engine, "cpu", **budget)
        rows.append([engine, d, f"{seconds:.1f}", f"{abs(card.mse / cpu.mse - 1):.0e}"])
    header = ["engine", "d", f"s on {available_cores()} cores", "relative difference in mse"]
    report("The same students", header, rows)


PARTS = [minimiser, flow, message_passing, peer, certificate, same_thresholds, same_students]

if __name__ == "__main__":
    choose_device(CARD)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    train(100), threshold(32, 0, CARD)  # CUDA loads its libraries at their first use
    for name in sys.argv[1:] or [part.__name__ for part in PARTS]:
        {part.__name__: part for part in PARTS}[name]()
