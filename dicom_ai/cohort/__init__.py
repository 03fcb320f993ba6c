"""Training cohorts: labelled studies that are split by patient and preprocessed once."""
