"""The audit's output: tables, figures, the HTML report and the private review."""
