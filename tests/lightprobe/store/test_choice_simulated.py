"""How well layers are chosen over many seeded tables. `pytest -s` prints the figures.

A whole run for each table would take minutes. So class means stand in for the probe, and their
scores are put into a real run's result, from which `choose` goes on as it does in a study.
"""

from copy import deepcopy

import numpy as np
import pytest
import torch
from planted_rows import PLANTED_ROWS, WIDTH, write_rows
from scipy import special

import lightprobe
from lightprobe.store.choice import Scored, choose, folds_key
from probes.solvers.left_out import left_out_loss

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

FOLDS, RESAMPLES = 5, 400
# How many deviations apart the classes are at each layer. The last is the best.
HARD = [0.8] * 11 + [1.15]


def real_result(rows):
    write_rows("rows.csv", rows)
    settings = f"{PLANTED_ROWS} data.train=rows.csv backbone.name=a_1 trainer.save_probe=false"
    [result] = lightprobe.run("table", settings.split()).results
    return result


def aurocs(scores, counts):
    """[draws], for labels that alternate. counts: [draws, rows], how often each row is drawn."""
    negatives, positives = counts[:, ::2], counts[:, 1::2]
    won = (positives @ (scores[1::2, None] > scores[::2]) * negatives).sum(1)
    return won / positives.sum(1) / negatives.sum(1)


def simulate(real, gaps, seed):
    """The choice among a new table's layers, those layers' results, and their true AUROCs."""
    random, rows = np.random.default_rng(seed), real.counts["test_examples"]
    labels, size = np.arange(rows) % 2, rows // FOLDS
    by_class = random.multinomial(size // 2, np.full(size // 2, 2 / size), (FOLDS, RESAMPLES, 2))
    draws = by_class.swapaxes(2, 3).reshape(FOLDS, RESAMPLES, size).astype(float)
    cells, truths = [], np.zeros(len(gaps))
    for layer, gap in enumerate(gaps):
        vectors, result, resampled = random.normal(size=(rows, WIDTH)), deepcopy(real), []
        vectors[:, 0] += gap * (labels - 0.5)
        for fold, test, counts in zip(
            result.folds, np.split(np.arange(rows), FOLDS), draws, strict=True
        ):
            known = np.delete(np.arange(rows), test)
            dev, train = np.split(known, [rows // 10])
            signs = 2 * labels - 1
            weights = 2 * signs[train] @ vectors[train] / len(train)
            problem = vectors[known], np.eye(2)[labels[known]], np.arange(len(known))
            fold.training = {
                "dev_loss": np.logaddexp(0, -signs[dev] * (vectors[dev] @ weights)).mean(),
                "left_out_loss": left_out_loss(*map(torch.from_numpy, problem)),
            }
            [fold.metrics["auroc"]] = aurocs(vectors[test] @ weights, np.ones((1, size)))
            resampled.append(aurocs(vectors[test] @ weights, counts))
            truths[layer] += special.ndtr(gap * weights[0] / np.linalg.norm(weights) / 2**0.5)
        result.metrics["auroc"] = np.mean([fold.metrics["auroc"] for fold in result.folds])
        result.provenance.layer = layer
        cells.append(Scored(result, {folds_key(None): np.array(resampled)}))
    return choose([[cell] for cell in cells]), [cell.results for cell in cells], truths / FOLDS


def figures(real, gaps, trials):
    """Means over the trials."""
    found = []
    for seed in range(trials):
        choice, results, truths = simulate(real, gaps, seed)
        saved, nested, best = choice.saved[0].results, choice.reported[0].results, np.argmax(gaps)
        truth, (low, high) = truths[saved.provenance.layer], nested.interval("auroc")
        by_dev = np.argmin([[f.training["dev_loss"] for f in r.folds] for r in results], axis=0)
        found.append(
            {
                "saves_best": saved.provenance.layer == best,
                "fold_finds_best": np.mean(np.equal(nested.nested.layers, best)),
                "dev_finds_best": np.mean(by_dev == best),
                "true": truth,
                "alone": saved.score,
                "nested": nested.score,
                "nested_by_dev": np.mean(
                    [results[layer].folds[n].metrics["auroc"] for n, layer in enumerate(by_dev)]
                ),
                "covered": low <= truth <= high,
                "warned": any(caution.code == "not_above_baseline" for caution in nested.warnings),
            }
        )
    means = {name: float(np.mean([trial[name] for trial in found])) for name in found[0]}
    print({name: round(mean, 3) for name, mean in means.items()})
    return means


def test_a_best_layer_that_one_split_misses_is_found_and_fairly_scored():
    found = figures(real_result(300), HARD, trials=60)
    assert round(15 * found["dev_finds_best"]) <= 6
    assert round(15 * found["saves_best"]) >= 13
    assert round(15 * found["fold_finds_best"]) >= 12
    assert found["nested"] == pytest.approx(found["true"], abs=0.02)
    assert found["nested_by_dev"] < found["true"] - 0.03
    assert found["covered"] >= 0.92


def test_one_good_layer_among_noise_is_not_taken_for_chance():
    found = figures(real_result(150), [0, 0, 0, 0.9], trials=60)
    assert found["nested"] == pytest.approx(found["true"], abs=0.015)
    assert found["nested_by_dev"] < found["true"] - 0.04
    assert found["covered"] >= 0.92
    assert found["warned"] < 0.15


def test_the_nested_score_of_noise_is_at_chance_where_the_best_layers_is_not():
    found = figures(real_result(100), [0] * 6, trials=60)
    assert found["alone"] > 0.57
    assert found["nested"] == pytest.approx(0.5, abs=0.025)
    assert found["covered"] >= 0.92
    assert found["warned"] >= 0.92
