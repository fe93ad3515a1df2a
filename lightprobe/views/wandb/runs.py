"""Weights & Biases: one run for each cell. Local files are the record, and W&B a view of them.

A run goes online if the user is logged in and the server answers, and is kept offline otherwise.
No fault of W&B's ends a cell. `sharing.py` says what may be sent.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from lightprobe.config.checkpoints import saved_at
from lightprobe.config.schema import Config
from lightprobe.store.definitions import Definitions
from lightprobe.store.files import Cell, load_results
from lightprobe.store.result import Result, score_columns
from lightprobe.views.wandb.sharing import (
    run_name,
    shared_scores,
    shared_settings,
    with_shared_names,
)
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest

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


_OPEN: set["Tracker"] = set()


class Tracker:
    """A context in which a cell's run is open."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.failed = False
        self.notes: list[str] = []
        self._epochs = 0

    def __enter__(self) -> Self:
        cell = self.cell
        settings = shared_settings(cell.config)
        saved = saved_at(cell.config.backbone.name or "", cell.config.backbone.revision)
        if saved and cell.config.backbone.step is None:
            settings["backbone.step"] = saved.step
        self.run = open_run(
            cell.config,
            cell.study,
            cell.study or cell.folder,
            self.notes,
            cell.id,
            name=run_name(cell),
            job_type="cell",
            config=settings | {"cell": cell.id},
        )
        if self.run is not None:
            _OPEN.add(self)
            with suppress(Exception):
                self._plot_against("train", "epoch")
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        self.close(failed=self.failed or kind is not None)

    def close(self, failed: bool) -> None:
        with suppress(Exception):
            _OPEN.remove(self)  # Raises unless the run is open.
            self.run.finish(exit_code=int(failed))

    def log(self, values: Mapping[str, float]) -> None:
        """One epoch's values. Epochs are counted on through portions and folds."""
        self._epochs += 1
        if self.run is not None:
            with suppress(Exception):
                self.run.log({**values, "train/epoch": self._epochs})

    def publish(self, result: Result) -> None:
        if self.run is not None:
            with suppress(Exception):
                self._log_curves(result)
                self._log_scores(result)

    def _log_curves(self, result: Result) -> None:
        lines = {"": result.curves}
        lines |= {f"{name}/": control.curves for name, control in result.controls.items()}
        for curve in Definitions.stored_in(result).curves.values():
            self._plot_against(curve.name, curve.x)
            rows: dict[float, dict[str, float]] = {}
            for prefix, curves in lines.items():
                for point in curves.get(curve.name, []):
                    row = rows.setdefault(point[curve.x], {})
                    for key, value in point.items():
                        row[f"{curve.name}/{key if key == curve.x else prefix + key}"] = value
            for x in sorted(rows):
                self.run.log(shared_scores(rows[x]))
        for effect in result.interventions.values():
            for step in effect.strengths:
                self._plot_against("steering", "strength")
                numbers = {key: value for key, value in step.items() if isinstance(value, float)}
                self.run.log({f"steering/{key}": value for key, value in numbers.items()})

    def _log_scores(self, result: Result) -> None:
        shared, metrics = with_shared_names(result), Definitions.stored_in(result).metrics
        columns = shared_scores(score_columns(shared))
        scores = {_path_of(name): value for name, value in columns.items()}
        # A sweep's search reads its metric from the history, not only from the summary.
        self.run.log(scores)
        about = {
            "warnings": [warning.kind for warning in shared.warnings],
            "lower_is_better": [name for name in metrics if metrics[name].lower_is_better],
            "method": "older" if result.older else "current",
        }
        self.run.summary.update(scores | about)

    def _plot_against(self, name: str, axis: str) -> None:
        self.run.define_metric(f"{name}/*", step_metric=f"{name}/{axis}", summary="none")


def close_open_runs() -> None:
    """For a worker that is about to be stopped, whose job no exception would reach."""
    for tracker in list(_OPEN):
        tracker.close(failed=True)


def _path_of(column: str) -> str:
    """What follows an `@` is a class or a strength, whose dots stay."""
    name, at, part = column.partition("@")
    return name.replace(".", "/") + at + part


def check_sweep(is_study: bool, config: Config) -> None:
    if _in_sweep() and (is_study or config.workers != 1):
        raise UserError("Under a W&B agent, one call is one run. Set grid=null and workers=1.")


def publish_stored(cell: Cell) -> None:
    """An agent waits for a run even when the cell has finished before."""
    if _in_sweep():
        with Tracker(cell) as tracker:
            tracker.publish(load_results(cell.folder))


def _in_sweep() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def open_run(
    config: Config, study: Path | None, folder: Path, notes: list[str], key: str, /, **run: Any
) -> Any:
    """Online if it may be, else offline, else None. `notes` is told of each step down.

    A `key` always gets the same run in its group, so that a rerun makes no duplicate.
    """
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
    group = config.wandb.group or (study.resolve().name if study else None)
    if not _in_sweep():  # An agent names its own runs.
        run["id"] = value_digest([group or folder.resolve().name, key])[:16]
    for mode in dict.fromkeys(["online" if chosen == "auto" else chosen, "offline"]):
        try:
            return _start_run(
                mode,
                dir=folder.resolve(),  # W&B's service stays in the folder where it started.
                project=config.wandb.project or os.environ.get("WANDB_PROJECT", "lightprobe"),
                entity=config.wandb.entity,
                group=group,
                tags=config.wandb.tags or None,
                **run,
            )
        except Exception as error:
            notes.append(f"W&B did not start in {mode} mode ({str(error)[:200]}).")
            run.pop("id", None)  # The client holds on to that of a failed start.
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
    resume: Any = "allow" if "id" in run and mode != "offline" else None
    try:
        return wandb.init(mode=mode, reinit="create_new", resume=resume, settings=settings, **run)
    except Exception as error:
        if resume and "deleted" in str(error):  # W&B never gives out a deleted run's id again.
            return _start_run(mode, **{name: run[name] for name in run.keys() - {"id"}})
        if mode != "offline" and (now := time.monotonic()) - started > SLOW_SECONDS:
            _DOWN[server] = now, str(error)
        raise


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
