"""Which device to compute on, in which precision, and what memory it has."""

import gc
import re

import numpy as np
import torch
from torch import Tensor

from lightprobe_core.errors import UserError

GPU_ERROR = re.compile(r"\b(CUDA( driver)? error|CUBLAS_STATUS|CUDNN_STATUS|cuDNN error)")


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


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """An ordinary copy would make the caller wait for all that the GPU has yet to compute."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def free_bytes(gpu: torch.device) -> int:
    """With what torch has set aside from earlier work, and would use again."""
    unused = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + unused


def return_memory() -> None:
    """Trainers and accelerate's hooks form cycles, which keep their tensors until collected."""
    gc.collect()
    torch.cuda.empty_cache()


def is_gpu_failure(error: BaseException) -> bool:
    """Whether the card, its driver or its libraries failed, which says nothing of the model."""
    is_typed = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return is_typed or (isinstance(error, RuntimeError) and bool(GPU_ERROR.search(str(error))))
