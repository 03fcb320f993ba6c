"""The typer application of `dicom-ai`."""

from dicom_ai import RESEARCH_ONLY
from dicom_ai.cli import audit, cohort, inspect, models, monitor, phantom, score, train
from dicom_ai.cli.common import create_app, run_app
from dicom_ai.jobs.memory import keep_freed_memory

app = create_app(f"Score screening mammograms, audit a model on local data, and retrain it there. {RESEARCH_ONLY}")
for module in (inspect, score, audit, monitor, train):
    app.add_typer(module.app)
app.add_typer(cohort.app, name="cohort")
app.add_typer(models.app, name="models")
app.add_typer(phantom.app, name="phantom")


def main() -> None:
    """Run the command that `sys.argv` names."""
    keep_freed_memory()
    run_app(app)
