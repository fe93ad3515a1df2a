"""A worker that is on its GPU from its first line."""

import asyncio
import os
import threading
from typing import Any

from distributed import Nanny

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
        own, earlier = os.environ.get(VISIBLE), self.pid
        os.environ[VISIBLE] = self.env[VISIBLE]
        starting = asyncio.ensure_future(super().instantiate())
        try:
            while not starting.done() and self.pid in (None, earlier):
                await asyncio.sleep(0.01)
        finally:
            del os.environ[VISIBLE]
            os.environ.update({} if own is None else {VISIBLE: own})
            _ONE_SPAWN.release()
        return await starting
