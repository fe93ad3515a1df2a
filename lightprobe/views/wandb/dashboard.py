"""The W&B dashboard of a study, as code."""

from typing import Any

from lightprobe_core.errors import UserError

LAYER_SCORES = ("accuracy", "uuas", "selectivity", "compression", "dibs_bits")


def build_dashboard(entity: str, project: str) -> Any:
    """A `wandb_workspaces` workspace. Its `save()` puts it on the server."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as spaces
    except ImportError:
        raise UserError(
            "The dashboard needs wandb-workspaces: pip install wandb-workspaces"
        ) from None

    def scatter(title: str, x: str, y: str) -> Any:
        return panels.ScatterPlot(title=title, x=panels.SummaryMetric(x), y=panels.SummaryMetric(y))

    def lines(title: str, curve: str, x: str, y: str) -> Any:
        keys: list[Any] = [f"{curve}/{y}", f"{curve}/random/{y}"]
        return panels.LinePlot(title=title, x=f"{curve}/{x}", y=keys, log_x=curve != "train")

    sections = {
        "Score by layer": [scatter(name, "layer", name) for name in LAYER_SCORES],
        "DIBS and MDL": [
            lines("DIBS: test loss during one fit", "dibs", "step", "test_loss"),
            lines(
                "DIBS of trees and numbers: bits during one fit", "dibs_bits", "step", "test_loss"
            ),
            lines("MDL: test loss of each portion", "curve", "examples", "test_loss"),
            lines("MDL: online code", "online", "examples", "total_bits"),
            scatter("DIBS against the online code", "online_bits", "dibs_bits"),
        ],
        "Trained against random": [
            scatter(name, f"control/random/{name}", name)
            for name in ("accuracy", "uuas", "dibs_bits")
        ],
        "Training": [lines("Dev loss", "train", "epoch", "dev_loss")],
    }
    return spaces.Workspace(
        entity=entity,
        project=project,
        name="lightprobe",
        sections=[spaces.Section(name=k, panels=own, is_open=True) for k, own in sections.items()],
    )
