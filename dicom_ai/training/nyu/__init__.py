"""The trainer of NYU's four-view classifier."""
