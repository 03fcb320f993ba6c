"""The entry point of both commands. It imports only the standard library, so Ctrl-C is handled from the start."""

import sys
from importlib import import_module
from io import TextIOWrapper

INTERRUPTED_EXIT_CODE = 130


def main() -> None:
    """Run the `dicom-ai` command."""
    run_entry_point("dicom_ai.cli.app")


def run_entry_point(module_name: str) -> None:
    """Import `module_name` and call its `main`. On Ctrl-C, print one line and exit with 130, without a traceback."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on standard error, for file names that are not UTF-8
    try:
        import_module(module_name).main()
    except BaseException as error:
        if not _is_caused_by_interrupt(error):
            raise
        print("Interrupted. Files that were already written are complete.", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)


def _is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Search the exception chain: typer turns an interrupt into an exit, and extension modules into an ImportError."""
    if error is None:
        return False
    return isinstance(error, KeyboardInterrupt) or _is_caused_by_interrupt(error.__cause__ or error.__context__)
