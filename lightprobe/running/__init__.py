"""From checked configs to stored results. A single run takes the same path as a study.

1. Plan      plan, over inputs and placing
2. Run it    study: here, or through cluster and slurm
3. One job   job, which calls the next three
4. Train     training, with progress; each fold is gathered in a `cell_run.CellRun`
5. Result    assembly, over merging
6. Write     `cell_run.write_cell`, through `store.files.writing_cell`
7. Last      replies, with `steer.prompts` only
"""
