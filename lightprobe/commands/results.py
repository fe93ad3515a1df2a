"""The commands that show finished runs: `report`, `compare` and `dashboard`.

Each imports its view late, so that none waits for the libraries of the others.
"""

from lightprobe_core.errors import UserError


def report(folder: str) -> None:
    from lightprobe.views.report.build import write_report

    print(f"The report is {write_report(folder)}")


def compare(folders: list[str], metric: str | None, all_pairs: bool) -> None:
    from lightprobe.store.comparison import compare as compare_runs
    from lightprobe.views.terminal import plain_console, show_comparison

    show_comparison(compare_runs(*folders, metric=metric, all_pairs=all_pairs), plain_console())
    if not all_pairs:
        print("To test every two cells, add --all-pairs.")


def dashboard(entity: str, project: str) -> None:
    from lightprobe.views.wandb.runs import is_logged_in
    from lightprobe.views.wandb.study import build_dashboard

    if not is_logged_in():
        raise UserError("The dashboard lives on W&B's server. Run `wandb login` first.")
    print(build_dashboard(entity, project).save().url)
