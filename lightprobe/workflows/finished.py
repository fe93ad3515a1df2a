"""A finished run as Python and notebooks see it: its summary, best probe and figures."""

import io
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from lightprobe.building.backbones import Loaded
from lightprobe.core.errors import UserError
from lightprobe.results.store import Results
from lightprobe.running.study import Run
from lightprobe.saved_probe import SavedProbe, load_probe

if TYPE_CHECKING:  # pandas and matplotlib load when a result is first looked at.
    import pandas as pd
    from matplotlib.figure import Figure

    from lightprobe.report.study import Study


@dataclass(frozen=True, repr=False)
class Finished(Run):
    """It shows as a short table, with a row for each model at its chosen layer."""

    folders: list[Path]
    """Of `results`."""
    loaded: Loaded | None = None

    @property
    def summary(self) -> "pd.DataFrame":
        import pandas as pd

        from lightprobe.results.ties import tied_places

        names = {"label": "model", "question": "task", "headline": "metric"}
        columns = ["question", "label", "setting", "layer", "headline", "score", "low", "high"]
        rows = pd.concat([self._study.courses, self._study.chosen]).drop_duplicates("place")
        rows = rows.sort_values("question", kind="stable", ignore_index=True)
        table = rows[[*columns, "baseline", "text_only"]].rename(columns=names)
        choices = [self._study.choices[row.question, row.model] for row in rows.itertuples()]
        is_twin = rows["is_random"] & ~rows.groupby(["question", "model"])["is_random"].transform(
            "all"
        )
        alone = self._study.all_means.loc[rows["place"], "score"].to_numpy()
        is_nested = [choice.is_led_by_nested for choice in choices]
        table["layer_score"] = pd.Series(alone).where(is_nested).mask(is_twin)
        tied = [tied_places(choice) if len(choice.tied) > 1 else "" for choice in choices]
        table["tied_layers"] = pd.Series(tied).mask(is_twin, "")
        return table.loc[:, (table.notna() & table.ne("")).any()]

    @property
    def best(self) -> Results:
        """The chosen cell's results. Under cross-validation, its test scores are nested."""
        return self._study.reported[self._best_cell]

    @cached_property
    def probe(self) -> SavedProbe:
        """That cell's probe. It reads texts through the model in memory, if the run did."""
        probe = load_probe(self._study.folders[self._best_cell])
        probe.loaded = self.loaded
        return probe

    def plot(self, name: str | None = None) -> "Figure":
        """One of the report's figures, such as `layers` or `roc`. By default, the first."""
        from lightprobe.report.build import DPI, study_plots
        from lightprobe.results.style import house_style

        names = []
        with house_style(font_size=7.5):
            for plot in study_plots(self._study):
                if name is None or plot.name.endswith(name):
                    plot.figure.savefig(buffer := io.BytesIO(), format="png", dpi=DPI)
                    # So a notebook shows it whether or not pyplot has been set up.
                    vars(plot.figure)["_repr_png_"] = buffer.getvalue
                    return plot.figure
                names.append(plot.name)
        raise UserError(f"This run has these figures: {', '.join(names) or 'none'}.")

    def report(self) -> Path:
        """Write the report of the output folder, and return its page."""
        from lightprobe.report.build import write_report

        return write_report(self.output)

    def __repr__(self) -> str:
        table = self.summary.to_string(index=False, float_format=_number) if self.results else ""
        return "\n".join([table, *self._remarks])

    def _repr_html_(self) -> str:
        table = self.summary.to_html(index=False, float_format=_number) if self.results else ""
        return table + "".join(f"<p>{escape(line)}</p>" for line in self._remarks)

    @property
    def _remarks(self) -> list[str]:
        from lightprobe.report.findings import cautions

        failed = [f"Failed: {folder.name}: {error}" for folder, error in self.failures.items()]
        lines = [f"Warning: {line}" for line in cautions(self._study)] if self.results else failed
        return [*lines, f"Results are in {self.output}"]

    @cached_property
    def _study(self) -> "Study":
        from lightprobe.report.study import Study

        if not self.results:
            raise UserError(*self.failures.values() or ["No cell of this run has finished."])
        return Study(self.output, self.folders)

    @property
    def _best_cell(self) -> int:
        first, *others = self._study.best_of_questions
        if others:
            raise UserError(
                "This study has several tasks or data sets, and so no one best probe. Pass one of "
                "its `folders` to load_probe."
            )
        return int(first.cell)


def _number(value: float) -> str:
    return f"{value:.4g}"
