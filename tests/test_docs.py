"""Tests that the manual matches the commands, settings, columns and source tree."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import dicom_ai as package
from dicom_ai.cli.app import app as dicom_ai
from dicom_ai.outputs import STANDARD_COLUMNS
from scp.cli.app import app as dicom_ai_scp
from scp.settings import Destination, Hl7Receiver, Limits, NodeSettings, Pacs, Rule, Sender, Tls

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {"dicom-ai": dicom_ai, "dicom-ai-scp": dicom_ai_scp}


def read_page(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_page_links_resolve_to_existing_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read_page(PAGES[0])] == []


def test_documented_commands_and_options_exist():
    command_lines = [
        line for page in PAGES for line in re.findall(r"^ +(dicom-ai(?:-scp)? .*)", read_page(page), re.MULTILINE)
    ]
    assert len(command_lines) > 40
    for line in command_lines:
        program, *arguments = shlex.split(line.removesuffix("\\"), comments=True)
        command = typer.main.get_command(PROGRAMS[program])
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        known_options = {name for parameter in command.params for name in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= known_options, line


def test_results_page_documents_every_column():
    page = read_page(ROOT / "docs" / "results.md")
    assert [column for column in STANDARD_COLUMNS if f"`{column}`" not in page] == []


@pytest.mark.parametrize("settings_class", [NodeSettings, Limits, Sender, Destination, Hl7Receiver, Tls, Pacs, Rule])
def test_node_page_documents_every_setting(settings_class):
    page = read_page(ROOT / "docs" / "node.md")
    assert [key for key in settings_class.model_fields if not re.search(rf"[`\[]{key}[`\]]", page)] == []


def test_python_page_documents_every_public_name_and_its_examples_run(monkeypatch, capsys):
    page = read_page(ROOT / "docs" / "python.md")
    assert [name for name in package.__all__ if name not in page or not getattr(package, name).__doc__] == []
    monkeypatch.chdir(ROOT)
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    stdout = capsys.readouterr().out
    assert stdout.count(" scored ") == 3
    assert "R-MLO" in stdout


def test_architecture_page_names_every_package_and_only_existing_paths():
    page = read_page(ROOT / "docs" / "architecture.md")
    documented_paths = re.findall(r"[\w/]+\.py\b|(?<=`)[\w/]+/(?=`)", page)
    roots = [ROOT, ROOT / "dicom_ai", ROOT / "dicom_ai" / "models"]
    assert [path for path in documented_paths if not any((root / path).exists() for root in roots)] == []

    packages = [f"{path.parent.name}/" for path in ROOT.glob("dicom_ai/*/__init__.py")]
    packages += [
        f"{top_package}/{path.parent.name}/"
        for top_package in ("scp", "reports")
        for path in ROOT.glob(f"{top_package}/*/__init__.py")
    ]
    assert [directory for directory in packages if directory not in documented_paths] == []
