"""The audit's input: score and label tables joined into a cohort, with its strata and readers."""
