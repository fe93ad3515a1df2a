"""Reaching W&B: its local service, the user's login, and a server that may be down."""

import os
import time
from pathlib import Path
from typing import Any

from lightprobe.config.schema import Config

INIT_SECONDS = 30
FINISH_SECONDS = 60
RETRY_SECONDS = 900
"""How long a server that kept a run waiting is left alone."""
SLOW_SECONDS = 1

NOTHING_GATHERED: dict[str, Any] = {
    "console": "off",
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "disable_job_creation": True,
    "label_disable": True,
    **dict.fromkeys(["host", "program", "program_abspath", "program_relpath"], "lightprobe"),
}
"""The client would send the output, arguments, code and paths of the process by itself."""

_DOWN: dict[str, tuple[float, str]] = {}
"""By server, when it last failed, and how."""


def session_settings() -> Any:
    """Those of this process, whose service is started if need be."""
    # The client's reports of its own errors may name paths.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        return wandb.setup().settings
    except Exception:
        # The variable may name the service of a process that has ended, or of another host.
        if not os.environ.pop("WANDB_SERVICE", None):
            raise
    return wandb.setup().settings


def is_logged_in() -> bool:
    """Whether `wandb.init` would find a key. It would prompt for one otherwise."""
    import wandb

    settings = session_settings()
    if settings.api_key or settings.identity_token_file:
        return True
    # Offline, `login` does not look. Unless silent, it asks the server for the user's name.
    earlier = settings.mode, settings.silent
    settings.mode, settings.silent = "online", True
    try:
        return wandb.login(prompt=False, verify=False)
    finally:
        settings.mode, settings.silent = earlier


def open_run(
    config: Config, study: Path | None, folder: Path, notes: list[str], /, **run: Any
) -> Any:
    """Online if it may be, else offline, else None. `notes` is told of each step down."""
    chosen: Any = config.wandb.mode
    if chosen == "auto":
        chosen = os.environ.get("WANDB_MODE", "auto")
    if chosen == "disabled":
        return None
    try:
        if chosen != "offline" and not is_logged_in():
            if chosen != "auto":
                notes.append("You are not logged in to W&B, so the run was kept offline.")
            chosen = "offline"
    except Exception as error:
        notes.append(f"W&B's login failed, so the run was kept offline ({str(error)[:200]}).")
        chosen = "offline"
    folder.mkdir(parents=True, exist_ok=True)
    for mode in dict.fromkeys(["online" if chosen == "auto" else chosen, "offline"]):
        try:
            return _start_run(
                mode,
                dir=folder.resolve(),  # W&B's service stays in the folder where it started.
                project=config.wandb.project or os.environ.get("WANDB_PROJECT", "lightprobe"),
                entity=config.wandb.entity,
                group=config.wandb.group or (study.resolve().name if study else None),
                tags=config.wandb.tags or None,
                **run,
            )
        except Exception as error:
            notes.append(f"W&B did not start in {mode} mode ({str(error)[:200]}).")
    return None


def _start_run(mode: Any, **run: Any) -> Any:
    """`wandb.init`. After a slow failure, the next runs fail at once in the same way."""
    import wandb

    server, started = session_settings().base_url, time.monotonic()
    if mode != "offline" and server in _DOWN and started - _DOWN[server][0] < RETRY_SECONDS:
        raise ConnectionError(_DOWN[server][1])
    settings = wandb.Settings(
        silent=mode == "offline",
        **NOTHING_GATHERED,
        init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", INIT_SECONDS)),
        finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", FINISH_SECONDS)),
    )
    try:
        return wandb.init(mode=mode, reinit="create_new", settings=settings, **run)
    except Exception as error:
        if mode != "offline" and (now := time.monotonic()) - started > SLOW_SECONDS:
            _DOWN[server] = now, str(error)
        raise
