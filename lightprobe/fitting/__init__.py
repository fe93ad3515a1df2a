"""Fitting and testing one bank of probes on one fold: what scores and interventions build on.

`fit` is the way in. `solvers` holds what `probe.solver` can name, and their mathematics is in
`probes/solvers/`. `resume` keeps finished fits, and `thresholds` sets those of a table's folds.
"""
