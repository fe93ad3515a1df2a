"""From what the callbacks recorded of one member to its scores of effort and their curves."""

import math
from collections.abc import Sequence
from itertools import accumulate

from datamodules.base import ProbeDataModule
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline, Outcome
from probes import DibsRecorder, VariationalCode, online_code_of, surplus
from probes.effort.formulas import PORTIONS, dibs_steps, dibs_terms
from probes.effort.portions import Portion
from probes.solvers.plateau import Course

# A probe that ran out of epochs is unfinished if its last ones gained this share of the loss.
STILL_IMPROVING = 0.01
# A task that is solved gains such a share for ever. Its loss is under this share of a guess's.
SOLVED = 0.01


def add_training(
    outcome: Outcome, course: Course, config: Config, data: ProbeDataModule, trivial_loss: float
) -> None:
    outcome.training = {
        "epochs": course.epochs,
        "best_epoch": course.best_epoch,
        "dev_loss": course.best_loss,
        "steps_per_epoch": len(data.train_dataloader()),
    }
    losses = zip(course.train_losses, course.dev_losses, strict=True)
    outcome.curves["training"] = [
        {"epoch": epoch, "train_loss": train, "dev_loss": dev}
        for epoch, (train, dev) in enumerate(losses, start=1)
    ]
    window = max(min(config.trainer.patience, course.epochs - 1), 1)
    earlier = min(course.dev_losses[:-window], default=math.inf)
    if (
        SOLVED * trivial_loss < course.best_loss < (1 - STILL_IMPROVING) * earlier
        and course.best_epoch + 1 >= course.epochs
    ):
        outcome.flags.add("unconverged")


def add_dibs(outcome: Outcome, recorder: DibsRecorder, member: int, trivial_loss: float) -> None:
    losses, planned = recorder.losses[member], recorder.planned_steps
    terms = dibs_terms(losses, planned)
    outcome.metrics["dibs"] = math.fsum(terms)
    outcome.baselines.append(Baseline("trivial_dibs", "dibs", len(terms) * trivial_loss))
    outcome.training["planned_steps"] = planned
    outcome.curves["dibs"] = [
        {"portion": float(portion), "step": step, "test_loss": term, "reached": int(step in losses)}
        for portion, step, term in zip(PORTIONS, dibs_steps(planned), terms, strict=True)
    ]
    if recorder.every_step:
        outcome.curves["steps"] = [{"step": step, "test_loss": x} for step, x in losses.items()]


def add_portions(
    outcome: Outcome, portions: Sequence[Portion], member: int, trivial_loss: float, config: Config
) -> None:
    places = [
        {"portion": portion.share, "examples": portion.examples, "targets": portion.targets[member]}
        for portion in portions
    ]
    losses = [portion.test_loss[member] for portion in portions]
    if {"curve", "sdl"} & set(config.scores):
        outcome.curves["curve"] = [
            place | {"test_loss": loss} for place, loss in zip(places, losses, strict=True)
        ]
    if "curve" in config.scores:
        outcome.metrics["curve_sum"] = math.fsum(losses)
        trivial = len(losses) * trivial_loss
        outcome.baselines.append(Baseline("trivial_curve_sum", "curve_sum", trivial))
    if "online" in config.scores:
        code = online_code_of(portions, member)
        outcome.metrics |= {"online_bits": code.bits, "compression": code.compression}
        outcome.baselines.append(Baseline("uniform_bits", "online_bits", code.uniform_bits))
        totals = accumulate(code.block_bits), accumulate(code.uniform_block_bits)
        outcome.curves["online"] = [
            place | {"block_bits": bits, "total_bits": total, "uniform_bits": uniform}
            for place, bits, total, uniform in zip(places, code.block_bits, *totals, strict=True)
        ]
    if "sdl" in config.scores:
        sizes = [0, *(portion.targets[member] for portion in portions)]
        bits, targets, is_bound = surplus(
            sizes, [trivial_loss, *losses], config.trainer.sdl_threshold
        )
        outcome.metrics |= {"sdl_bits": bits, "sample_complexity": targets}
        if is_bound:
            outcome.flags.add("sdl_is_bound")


def add_variational(outcome: Outcome, code: VariationalCode, member: int) -> None:
    bits = code.model_bits[member] + code.data_bits[member]
    outcome.metrics |= {
        "variational_bits": bits,
        "variational_model_bits": code.model_bits[member],
        "variational_compression": code.uniform_bits[member] / bits,
    }
    outcome.baselines.append(
        Baseline("uniform_bits", "variational_bits", code.uniform_bits[member])
    )
