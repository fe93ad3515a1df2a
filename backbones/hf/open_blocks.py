"""The `with` blocks that have hooks on a user's model, and which threads each of them is for."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from backbones.base import MODEL_LOCK
from lightprobe_core.errors import UserError

Kind = Literal["edit", "watch"]


@dataclass(eq=False)
class OpenBlock:
    """Hooks run on every thread, so each asks `holds_here`. Edits and watches are independent."""

    model: nn.Module
    kind: Kind
    opener: threading.Thread = field(default_factory=threading.current_thread)
    earlier_threads: list[threading.Thread] = field(default_factory=threading.enumerate)
    hooks: ExitStack = field(default_factory=ExitStack)
    """They are removed when the block ends. Hold `MODEL_LOCK` to add one."""

    def holds_here(self) -> bool:
        """A thread with blocks of its own gets just those.

        Any other may work for the opener, as a streamer's does: it gets the blocks of the main
        thread, or those that were open when it began.
        """
        thread = threading.current_thread()
        blocks = [b for b in tuple(_OPEN) if b.model is self.model and b.kind == self.kind]
        if any(block.opener is thread for block in blocks):
            return self in blocks and self.opener is thread
        inherited = [
            block
            for block in blocks
            if block.opener is threading.main_thread() or thread not in block.earlier_threads
        ]
        if len({block.opener for block in inherited}) > 1:
            raise UserError(
                f"Several threads are {self.kind}ing this model, and it is not clear whose "
                f"{self.kind} this thread should get. Open its own `with` block in it."
            )
        return self in inherited


_OPEN: list[OpenBlock] = []
_WHILE_ANY_IS_OPEN = ExitStack()


@contextmanager
def open_block(model: nn.Module, kind: Kind) -> Iterator[OpenBlock]:
    block = OpenBlock(model, kind)
    with MODEL_LOCK:
        if not _OPEN:
            # What was compiled before would run on without the hooks, in silence.
            _WHILE_ANY_IS_OPEN.enter_context(torch.compiler.set_stance("force_eager"))
        _OPEN.append(block)
    try:
        yield block
    finally:
        with MODEL_LOCK:
            block.hooks.close()
            _OPEN.remove(block)
            if not _OPEN:
                _WHILE_ANY_IS_OPEN.close()
