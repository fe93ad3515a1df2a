"""A worker that is on its GPU from its first line."""

import asyncio
import threading
from typing import Any

from distributed import Nanny

from lightprobe_core.environment import variables_set

VISIBLE = "CUDA_VISIBLE_DEVICES"
_ONE_SPAWN = threading.Lock()


class PinnedNanny(Nanny):
    """Dask sets `env` only after a new worker has imported the user's script, which may start CUDA.

    So this process holds the worker's value for the moment in which the worker inherits it.
    """

    async def instantiate(self) -> Any:
        if VISIBLE not in self.env:
            return await super().instantiate()
        while not _ONE_SPAWN.acquire(blocking=False):
            await asyncio.sleep(0.01)
        try:
            with variables_set({VISIBLE: self.env[VISIBLE]}):
                earlier, starting = self.pid, asyncio.ensure_future(super().instantiate())
                while not starting.done() and self.pid in (None, earlier):
                    await asyncio.sleep(0.01)
        finally:
            _ONE_SPAWN.release()
        return await starting
