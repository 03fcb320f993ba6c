"""Retraining on a prepared cohort, and the replication of the experiment of Condon et al."""
