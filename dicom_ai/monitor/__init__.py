"""Drift detection on the scores of mammography units, and their alignment with a reference. The node uses it too."""
