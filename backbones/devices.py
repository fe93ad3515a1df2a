"""Which device to compute on, and in which precision."""

import torch

from lightprobe_core.errors import UserError


def choose_device(accelerator: str = "auto") -> torch.device:
    """The first visible GPU where there is one, unless `accelerator` says otherwise."""
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"accelerator is {accelerator}, but torch sees no CUDA GPU.")
    return torch.device("cuda", 0)


def precision_of(asked: str, device: torch.device) -> str:
    if asked != "auto":
        return asked
    # On a CPU it would move scores, and only on some processors.
    return "bfloat16" if device.type == "cuda" and has_native_bfloat16(device) else "float32"


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001
