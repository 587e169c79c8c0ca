"""From a `device=` argument to a Device."""

import re
from typing import TYPE_CHECKING, TypeAlias

from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import HOST, Device

if TYPE_CHECKING:
    import torch

DeviceName: TypeAlias = "str | torch.device"


def choose_device(name: DeviceName, worthwhile: bool = True) -> Device:
    """The device that is named, which must be there even if it goes unused.

    Work that is not `worthwhile` on a card stays on the host, unless a torch.device asks for it.
    """
    text = str(name).strip().lower()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise QsweepError(f"device must be cpu, cuda, or one card such as cuda:1 (got {name!r})")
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
