"""The `dicom-ai-scp` command.

Each command imports what it needs inside its function, so that `--help` is fast and a command loads only its own
dependencies. The docstring of a command function is its help text.
"""
