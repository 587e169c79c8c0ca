"""Naming a device, and certificates on PyTorch's tensors against NumPy's."""

import contextlib
import sys

import numpy as np
import pytest
from witnesses import checked_verdict

from qsweep import Instance, QsweepError, certify, train, unique_threshold
from qsweep.devices.device_selection import choose_device
from qsweep.devices.numpy_device import HOST
from qsweep.model.model_settings import Ensemble
from qsweep.theory.smallest_unique_n import BoundarySearch
from qsweep.workflow.slurm.executor import gres_option
from qsweep.workflow.slurm.job_endings import Kind, ending


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:256", "mps", "", None, 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(QsweepError, match="must be cpu, cuda"):
        certify(Instance.draw(3, 1, 5), device=name)


@pytest.mark.parametrize("function", [certify, unique_threshold, train])
def test_a_card_needs_pytorch_even_for_small_work(function, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "qsweep.devices.torch_device", raising=False)
    monkeypatch.delattr("qsweep.devices.torch_device", raising=False)
    with pytest.raises(QsweepError, match=r"needs PyTorch.*qsweep\[gpu\]"):
        function(Instance.draw(3, 1, 5), device="cuda")
    assert function(Instance.draw(3, 1, 6), device=" CPU")


@pytest.mark.parametrize(
    ("built", "cards", "message"),
    [(False, 0, "build of PyTorch with CUDA"), (True, 0, "sees no GPU"), (True, 1, "only 1 GPU")],
)
def test_a_card_that_is_not_there(built, cards, message, torch, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    with pytest.raises(QsweepError, match=message):
        certify(Instance.draw(3, 1, 5), device="cuda:1")
    if cards:  # small work stays on the host, so this card is never touched
        assert certify(Instance.draw(3, 1, 6), device="cuda").unique


def test_a_full_card_is_the_machines_trouble(torch, tensors, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation")

    monkeypatch.setattr(torch.linalg, "cholesky_ex", full)
    with pytest.raises(QsweepError, match=r"GPU failed: CUDA out of memory\. Use a GPU") as error:
        certify(Instance.draw(6, 1, 12), device=tensors)
    end = ending(
        "FAILED", "NonZeroExitCode", f"12:00 failed: {error.value}", f"Error: {error.value}"
    )
    assert (end.kind, "the GPU failed" in end.words) == (Kind.ERROR, True)


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasDgemm", QsweepError),
        ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR", QsweepError),
        ("shapes cannot be multiplied", RuntimeError),
    ],
)
def test_an_error_of_cudas_libraries_is_the_cards(words, kind, torch, tensors, monkeypatch):
    def fail(*_):
        assert not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
        raise RuntimeError(words)

    monkeypatch.setattr(torch.linalg, "cholesky_ex", fail)
    with pytest.raises(kind, match=words):
        certify(Instance.draw(6, 1, 12), device=tensors)
    assert torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction


@pytest.mark.parametrize("capability", [(7, 0), (7, 5)])
def test_a_card_must_be_new_enough_for_pytorch(capability, torch, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    answers = {"is_available": True, "device_count": 1, "get_device_capability": capability}
    for name, value in (answers | {"get_arch_list": ["sm_75", "sm_90a", "sm_100"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    refused = pytest.raises(QsweepError, match=r"compute capability 7\.0, .* needs 7\.5")
    with refused if capability < (7, 5) else contextlib.nullcontext():
        assert certify(Instance.draw(3, 1, 6), device="cuda").unique


@pytest.mark.parametrize(
    ("resources", "option"),
    [
        ({}, ""),
        ({"gpu": 1}, " --gres=gpu:1"),
        ({"gpu": 1, "gres": "gpu:a100:1"}, " --gres=gpu:a100:1"),
        ({"gpu": 1, "gres": "scratch:9G"}, " --gres=scratch:9G,gpu:1"),
        ({"gpu": 2, "gpu_model": "a100-80gb"}, " --gres=gpu:a100-80gb:2"),
        ({"gpu": 1, "slurm_extra": "--gpus-per-node=1"}, ""),
        ({"gpu": 1, "gpu_model": "$(x)"}, " --gres='gpu:$(x):1'"),
    ],
)
def test_a_users_request_for_a_gpu_replaces_ours(resources, option):
    assert gres_option(resources) == option


def test_verdicts_equal_numpys_and_have_witnesses(tensors):
    rng, verdicts = np.random.default_rng(0), []
    for seed in range(80):
        d, m_star = rng.integers(1, 10, 2).tolist()
        law = ["gaussian", "rademacher"][seed % 4 == 0]
        instance = Instance.draw(d, m_star, int(rng.integers(1, d * d + 2)), seed, inputs=law)
        verdicts.append(checked_verdict(instance, certify(instance, device=tensors)))
        assert verdicts[-1] is certify(instance).unique
    assert min(verdicts.count(True), verdicts.count(False)) > 15


@pytest.mark.filterwarnings("ignore::qsweep.InputLawWarning")
def test_degenerate_data_get_numpys_verdicts(tensors):
    x = np.random.default_rng(0).normal(size=(9, 4))
    x.flags.writeable = False
    rows = [np.zeros((3, 4)), np.eye(4), x[:3], x[:7], x[::-1], x * [1, 1, 1, 0], x * [0, 1, 1, 1]]
    rows += [np.vstack([x[:k], np.zeros((1, 4)), -3 * x[:k]]) for k in (4, 6, 8)]
    for inputs in rows:
        for rank in (0, 1, 2, 4):
            instance = Instance(inputs, np.diag(1.0 * (np.arange(4) < rank)))
            proof = certify(instance, device=tensors)
            assert checked_verdict(instance, proof) is certify(instance).unique


@pytest.mark.parametrize(("d", "m_star"), [(32, 1), (14, 3), (8, 6)])
def test_thresholds_equal_numpys_without_the_hosts_help(d, m_star, tensors, monkeypatch):
    instances = [Instance.draw(d, m_star, 8 * d, seed) for seed in range(2)]
    expected = list(map(unique_threshold, instances))
    for name in ("pivoted_qr", "independent"):
        monkeypatch.setattr(HOST, name, None)
    assert [unique_threshold(instance, device=tensors) for instance in instances] == expected


def test_a_search_moves_between_devices_with_its_start(tensors):
    def search_on(device):
        return BoundarySearch.of_seed(Ensemble(d=24, m_star=2), 1, device)

    devices, plain = [choose_device(tensors), HOST], search_on(HOST)
    while (expected := plain.advance()) is None:
        pass
    search = search_on(devices[0])
    while (boundary := search.advance()) is None:
        devices.reverse()
        saved, search = search.snapshot(), search_on(devices[0])
        search.restore(saved)
        np.testing.assert_allclose(search.snapshot()["axes"], saved["axes"], atol=1e-9)
    assert boundary == expected
