"""The commands of `dicom-ai-scp`, in the order in which `--help` lists them."""

from collections.abc import Callable

from dicom_ai import RESEARCH_ONLY
from dicom_ai.cli.common import create_app, run_app
from scp.cli import inspect, operate, serve, setup, transfer

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": setup.show_demo,
    "init": setup.write_settings_template,
    "check": setup.run_checks,
    "serve": serve.serve_node,
    "status": inspect.print_status,
    "retry": operate.retry_studies,
    "discard": operate.discard_studies,
    "withdraw": operate.withdraw_objects,
    "release": operate.release_results,
    "catch-up": transfer.queue_missed_studies,
    "find": inspect.print_history,
    "export": inspect.write_export,
    "erase": operate.erase_patient,
    "backup": operate.write_backup,
    "restore": operate.restore_backup,
    "send": transfer.send_studies,
    "pull": transfer.pull_studies,
    "analyze": serve.analyze_studies,
}

app = create_app(f"A DICOM node that analyses the mammograms sent to it, and returns the results. {RESEARCH_ONLY}")
for name, function in _COMMANDS.items():
    app.command(name)(function)


def main() -> None:
    """Run the application, and convert its errors to messages and exit codes."""
    run_app(app)
