import pickle

import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.settings.reading import DeviceSettings, ReadingSettings, load_settings
from scp.settings import NodeSettings

DEVICE_TABLE = '[[devices]]\nmanufacturer = "Fuji"\n'


def test_load_settings_defaults_without_file_and_ignores_node_keys(home):
    assert load_settings(None) == ReadingSettings()
    (home / "settings.toml").write_text(f'\ufeffport = 104\ndevice = "cpu"\n{DEVICE_TABLE}window = "Dark"', "utf-8")
    settings = pickle.loads(pickle.dumps(load_settings(None)))
    assert settings.devices == (DeviceSettings(manufacturer="Fuji", window="dark"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DEVICE_TABLE * 2 + "windw = 1", r"devices\[2\].windw: no such setting"),
        (DEVICE_TABLE + "window = 0", r'devices\[1\].window: give "none"'),
        (DEVICE_TABLE + "window = false", r'devices\[1\].window: give "none"'),
        (DEVICE_TABLE + "working_rows = 3", r"devices\[1\].working_rows: .* 256"),
        ("[[devices]]\nwindow = 1", r"devices\[1\]: name the device"),
        ('[devices]\nmodel = "a"', "devices: must be a list"),
        ('[[device]]\nmodel = "a"', r"device: .*write \[\[devices\]\]"),
        ('[[Devices]]\nmodel = "a"', r"Devices: .*write \[\[devices\]\]"),
        ("\nmodel = phantom", "not TOML.*line 2.*quotes"),
    ],
)
def test_load_settings_names_invalid_key(content, message, tmp_path):
    (tmp_path / "s.toml").write_text(content)
    with pytest.raises(DicomAiError, match=message):
        load_settings(tmp_path / "s.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port = true", "port: true and false"),
        ("keep_days = false", "keep_days: true and false"),
        ("[limits]\nattempts = true", "limits.attempts: true and false"),
        ('[[senders]]\nae_title = "A"\naddress = true', r"senders\[1\].address: true and false"),
        (r'data_dir = "C:\temp\node"', "data_dir: holds a control character.*single quotes"),
        (r'model = "a\u0000b"', "model: holds a control"),
        ('[[destinations]]\nname = "a"\nfolder = "b\\r"', r"destinations\[1\].folder: holds a control"),
    ],
)
def test_load_settings_rejects_boolean_numbers_and_control_characters(content, message, tmp_path):
    (tmp_path / "s.toml").write_text(content)
    with pytest.raises(DicomAiError, match=message):
        load_settings(tmp_path / "s.toml", NodeSettings)


def test_load_settings_raises_when_explicit_file_is_missing(tmp_path):
    with pytest.raises(DicomAiError, match="Cannot read the settings file"):
        load_settings(tmp_path / "absent.toml")
