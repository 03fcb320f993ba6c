import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from benchmarks.coverage import simulate_cohort
from dicom_ai.audit.report.figures import _find_font_families
from dicom_ai.audit.run import run_audit

CLINICS = ["東京東京東京東京東京", "京東"]


@pytest.fixture
def audit():
    _find_font_families.cache_clear()
    table = simulate_cohort(np.random.default_rng(0), 20, 40)
    return run_audit(table.assign(clinic=np.resize(CLINICS, len(table))), score="a", by="clinic", resamples=100)


def write_font(path, characters):
    """Write to `path` a font that draws each of `characters` as a triangle."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((1000, 0))
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "triangle"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(dict.fromkeys([".notdef", "triangle"], pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "triangle"], (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.mark.filterwarnings("error:Glyph")
def test_figure_uses_fallback_font_for_missing_glyphs(audit, tmp_path, monkeypatch):
    (tmp_path / "broken.ttf").write_text("no font")
    installed = [str(tmp_path / "broken.ttf"), write_font(tmp_path / "triangles.ttf", "東京")]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    figure = audit.figures["subgroups_exam"]
    figure.savefig(tmp_path / "figure.png")  # which warns of any glyph that is missing
    assert all(text.get_window_extent().x0 > 0 for text in figure.axes[0].texts)


@pytest.mark.filterwarnings("error:Glyph")
def test_figure_warns_once_and_keeps_svg_text_when_no_font_has_glyphs(audit, monkeypatch, caplog):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    assert CLINICS[0] in audit.render_files()["figures/subgroups_exam.svg"].decode()
    assert caplog.text.count("No font on this machine has 京 東") == 1
