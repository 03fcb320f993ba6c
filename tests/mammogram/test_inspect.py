import re

import numpy as np
import pytest
from PIL import Image

from dicom_ai.analyser.contact_sheet import CROP_COLOUR, WINDOW_COLOUR
from dicom_ai.cli import inspect
from tests.commands import run_dicom_ai
from tests.mammogram.images import make_breast, make_image, save_dataset


@pytest.fixture
def inspect_command(capsys):
    def run_inspect(*arguments, code=0):
        outcome = run_dicom_ai(capsys, "inspect", *arguments)
        assert outcome.code == code
        return outcome.text

    return run_inspect


def get_colour_extent(pixels, colour):
    """Return the height and width of the bounding box of `colour` in `pixels`."""
    return np.ptp(np.argwhere((pixels == colour).all(axis=2)), axis=0) + 1


def test_inspect_lists_every_file_and_draws_crop_and_window(inspect_command, tmp_path):
    full_size = {"ImagerPixelSpacing": [0.1, 0.1]}
    save_dataset(make_image("R-CC", make_breast(2000, 1500)[:, ::-1], **full_size), tmp_path / "in" / "[bold]a")
    save_dataset(make_image("L-CC", np.zeros((2000, 1500)), **full_size), tmp_path / "in" / "blank")
    save_dataset(make_image(ViewPosition="ML", Manufacturer="Odd\x1b[2J"), tmp_path / "in" / "lateral")
    output = inspect_command(tmp_path / "in", "--output", tmp_path / "new" / "sheet.png")
    assert re.search(r"\[bold\]a +R-CC +Sample Imaging +used: no window, mirrored\n", output)
    assert re.search(r"blank +L-CC +Sample Imaging +left out: blank image", output)
    assert re.search(r"lateral +- +Odd\?\[2J +left out: not a standard view: ML", output)
    assert "lacks L-CC, L-MLO, R-MLO" in output
    assert "Note: The model was not trained" in output

    sheet = np.asarray(Image.open(tmp_path / "new" / "sheet.png"))
    scale = get_colour_extent(sheet, WINDOW_COLOUR)[0] / 2677
    assert get_colour_extent(sheet, WINDOW_COLOUR)[1] == pytest.approx(1942 * scale, abs=2)
    assert get_colour_extent(sheet, CROP_COLOUR) == pytest.approx(np.array([1700, 950]) * scale, abs=8)


def test_inspect_applies_model_settings_and_table_and_paginates_sheets(
    inspect_command, tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setattr(inspect, "STUDIES_PER_SHEET", 2)
    for index in range(3):
        save_dataset(
            make_image(StudyInstanceUID=f"2.25.{index}", ViewPosition=None, WindowCenter=9, WindowWidth=9),
            tmp_path / f"{index}",
        )
    (tmp_path / "t.csv").write_text("file,view\n0,CC\n1,CC\n2,MLO")
    (tmp_path / "s.toml").write_text('[[devices]]\nmanufacturer = "sample"\nwindow = "none"')
    options = ["--images", tmp_path / "t.csv", "--settings", tmp_path / "s.toml", "--output", tmp_path / "sheets"]
    assert inspect_command(tmp_path, "--model", tiny_model, *options).count("used: no window (device settings)") == 3
    assert {path.name for path in (tmp_path / "sheets").iterdir()} == {"contact-sheet.png", "contact-sheet-2.png"}


def test_inspect_fails_on_invalid_input_or_output(inspect_command, tmp_path):
    assert "no DICOM files" in inspect_command(tmp_path, code=1)
    assert "png file or a directory" in inspect_command(tmp_path, "--output", tmp_path / "image.dcm", code=1)
