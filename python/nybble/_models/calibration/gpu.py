"""What torch needs to calibrate on a GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def torch_device(name: str) -> torch.device:
    """`name` is that of a device which nybble itself can use."""
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        cause = "finds no such GPU" if torch.backends.cuda.is_built() else "was built without CUDA"  # type: ignore[no-untyped-call]
        raise RuntimeError(f"cannot run the model on {name}: torch {torch.__version__} {cause}")
    return device


@contextmanager
def exactly(device: torch.device) -> Iterator[None]:
    """Has a GPU compute in full f32, and give the same sums each time. These settings are the whole process's.

    TF32 has too few bits to factor the moments, and a run that resumes must repeat what the first one would have done.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            for operators in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
                stack.callback(setattr, operators, "fp32_precision", operators.fp32_precision)
                operators.fp32_precision = "ieee"
            was_on, warned = (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            stack.callback(torch.use_deterministic_algorithms, was_on, warn_only=warned)
            torch.use_deterministic_algorithms(True, warn_only=True)
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The fused ones' backward passes add in any order.
        yield
