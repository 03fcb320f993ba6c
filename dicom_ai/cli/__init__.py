"""The `dicom-ai` command, with one module for each command or command group.

Each command imports its implementation inside its function, so that `--help` loads neither NumPy, pandas nor torch.
"""
