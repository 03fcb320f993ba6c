"""The audit's statistics. Their confidence intervals come from one patient-level bootstrap."""
