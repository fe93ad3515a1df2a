"""From stored results to a page, figures and tables.

    What appears   build, which lists every figure and table in order, and fills page.html
    Their parts    question; table_formats; `views.drawing`
    By subject     tables (of scores), layers, predictions, transfer, interventions, checkpoints,
                   trees, dibs_paper and spelling_paper
    Prose          findings, methods
    A second page  token_page, which fills tokens.html

A new figure is a function in the file of its subject, and one line in `build.py`.
"""
