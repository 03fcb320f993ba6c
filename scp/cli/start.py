"""The entry point of `dicom-ai-scp`."""

from dicom_ai.cli.start import run_entry_point


def main() -> None:
    """Run the `dicom-ai-scp` command."""
    run_entry_point("scp.cli.app")
