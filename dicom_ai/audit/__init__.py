"""Measurement of a model's accuracy on a site's own data.

The entry points are `run.run_audit` and `calibrate.calibrate_model`. Data flows from `data` through `statistics` to
`report`, and each of these packages imports only the earlier ones.
"""
