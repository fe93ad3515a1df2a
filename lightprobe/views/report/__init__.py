"""From stored results to a page, figures and tables."""
