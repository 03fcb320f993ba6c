"""Ground truth from a site's label tables, joined to its exams. The entry point is `reading.read_labels`.

The stages are `parsing` (cells to statements), `matching` (rows to exams by ID), `timeline` (rows to exams by date),
`findings` (statements to one label per breast and exam) and `exclusions` (the user's rules).
"""
