"""Studies over attention heads, in which each layer is stood for by its best head."""

import pandas as pd

from lightprobe.store.choice import best_first
from lightprobe.store.places import is_blend
from lightprobe.views.report.study import Study


def heads_of(study: Study, means: pd.DataFrame) -> pd.Series:
    """For each row, the head that it reads, or NaN."""
    return pd.to_numeric(means["cell"].map(study.frame["backbone.head"]))


def has_heads(study: Study) -> bool:
    return bool(study.frame["backbone.head"].nunique() > 1)


def without_head(settings: pd.Series) -> pd.Series:
    return settings.str.replace(r"(^|, )backbone\.head=\w+", "", regex=True).str.removeprefix(", ")


def along_layers(study: Study, means: pd.DataFrame) -> pd.DataFrame:
    """The rows that a line over the layers joins: no blend, and each layer's best `head`.

    Head 3 of one layer has nothing to do with head 3 of the next.
    """
    means = means.assign(head=heads_of(study, means))[~means["layer"].map(is_blend)].infer_objects()
    if means["head"].nunique() < 2:
        return means
    means = means.assign(setting=without_head(means["setting"]))
    ranked = best_first(means)
    place = ["model", "setting", "layer"]
    return means.merge(ranked.drop_duplicates(place)[[*place, "head"]]).sort_values("layer")
