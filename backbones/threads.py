"""Sharing a model between threads."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from lightprobe.core.errors import UserError

MODEL_LOCK = threading.RLock()
"""Held while a model is built, copied, hooked or read.

There is one for the process: probes may share a model, and building one changes the state of torch.
"""


@dataclass(eq=False)
class OpenEdit:
    """A `with` block that edits a model. Hooks run on every thread, so each asks `holds_here`."""

    model: nn.Module
    opener: threading.Thread = field(default_factory=threading.current_thread)
    earlier_threads: list[threading.Thread] = field(default_factory=threading.enumerate)

    def holds_here(self) -> bool:
        """A thread with blocks of its own gets just those.

        Any other may work for the opener, as a streamer's does: it gets the blocks of the main
        thread, or those that were open when it began.
        """
        thread = threading.current_thread()
        edits = [edit for edit in tuple(_OPEN_EDITS) if edit.model is self.model]
        if any(edit.opener is thread for edit in edits):
            return self in edits and self.opener is thread
        inherited = [
            edit
            for edit in edits
            if edit.opener is threading.main_thread() or thread not in edit.earlier_threads
        ]
        if len({edit.opener for edit in inherited}) > 1:
            raise UserError(
                "Several threads are editing this model, and it is not clear whose edit this "
                "thread should get. Open its own `with probe.steer` or `with probe.erase` in it."
            )
        return self in inherited


_OPEN_EDITS: list[OpenEdit] = []
_WHILE_ANY_IS_OPEN = ExitStack()


@contextmanager
def open_edit(model: nn.Module) -> Iterator[OpenEdit]:
    edit = OpenEdit(model)
    with MODEL_LOCK:
        if not _OPEN_EDITS:
            # What was compiled before would run on without the hooks, in silence.
            _WHILE_ANY_IS_OPEN.enter_context(torch.compiler.set_stance("force_eager"))
        _OPEN_EDITS.append(edit)
    try:
        yield edit
    finally:
        with MODEL_LOCK:
            _OPEN_EDITS.remove(edit)
            if not _OPEN_EDITS:
                _WHILE_ANY_IS_OPEN.close()
