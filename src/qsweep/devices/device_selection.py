"""The conversion of a user's `device=` argument to a `Device`."""

import re
from typing import TYPE_CHECKING, TypeAlias

from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import HOST, Device

if TYPE_CHECKING:
    import torch

DeviceName: TypeAlias = "str | torch.device"


def choose_device(name: DeviceName, worthwhile: bool = True) -> Device:
    """Return the `Device` for a name such as "cpu" or "cuda:1", or for a `torch.device`.

    Raise a QsweepError if the device is not available, even if it would go unused. If the work is
    too small to be `worthwhile` on a GPU, return the NumPy device, unless `name` is a
    `torch.device`.
    """
    text = str(name).strip().lower()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise QsweepError(f"device must be cpu, cuda, or one GPU such as cuda:1 (got {name!r})")
    if isinstance(name, str) and text == "cpu":
        return HOST
    try:
        from qsweep.devices import torch_device
    except ImportError as error:
        raise QsweepError(
            f"device {text} needs PyTorch, which comes with the extra qsweep[gpu] ({error})"
        ) from None
    device = torch_device.find(text)
    return device if worthwhile or not isinstance(name, str) else HOST
