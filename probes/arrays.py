"""Taking vectors in whatever form a notebook holds them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any) -> Tensor:
    """From a tensor, an array, a DataFrame, or a list or Series of vectors. Raises `ValueError`."""
    if isinstance(values, Tensor):
        return values
    try:
        if hasattr(values, "columns") or getattr(values, "dtype", object) != object:  # noqa: E721
            return torch.from_numpy(np.array(values, np.float32))
        rows = list(values)
        if rows and isinstance(rows[0], Tensor):
            return torch.stack([row.detach().cpu() for row in rows])
        return torch.from_numpy(np.array(rows, np.float32))
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"vectors must be numbers, equally many for each example: {error}"
        ) from None
