import re
from importlib.resources import files

import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.settings.reading import load_settings
from scp.settings import NodeSettings, parse_destination, parse_sender


def load_settings_text(tmp_path, text):
    (tmp_path / "settings.toml").write_text(text)
    return load_settings(tmp_path / "settings.toml", NodeSettings)


def test_template_contains_every_key_with_its_default(tmp_path):
    template = (files("scp") / "templates" / "settings.toml").read_text()
    (priors_rule,) = load_settings_text(tmp_path, template).rules
    assert load_settings_text(tmp_path, template) == NodeSettings(rules=[priors_rule])
    settings = load_settings_text(tmp_path, re.sub(r"^#(?=[\w\[])", "", template, flags=re.MULTILINE))
    assert settings.model_fields_set == set(NodeSettings.model_fields)
    changed_keys = {key for key, value in settings if value != getattr(NodeSettings(), key)}
    assert changed_keys == {
        "other_models",
        "rules",
        "data_dir",
        "senders",
        "destinations",
        "tls",
        "pacs",
        "devices",
        "results",
    }
    assert (settings.data_dir, settings.tls.key) == (tmp_path / "node", tmp_path / "node.key")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('host = "0.0.0.0"', "senders must list who may send"),
        ('host = ""', "host:"),
        ('host = "192.0.2.1:104"', "host: must be a host name or an IP address"),
        ("[limits]\nquiet_s = 1", "limits.quiet_s: no such setting in this table .*above its first table"),
        ('[[senders]]\nae_title = "PACS"\naddress = "192.0.2.5/24"', "a network by its first address"),
        (
            '[pacs]\nae_title = "P"\nhost = "p"\nport = 1\nmove_port = 2\ntls = {}',
            "move_port=2 with tls requires tls.certificate",
        ),
        ("prot = 104", "prot: no such setting"),
        ("quiet_s = nan", "quiet_s:"),
        ('ae_title = "SEVENTEEN_LETTERS"', "ae_title: an AE title has"),
        ('[[senders]]\nae_title = "PACS"\naddress = "pacs"', r"senders\[1\].address"),
        ('[[destinations]]\nname = "a"\nhost = "pacs"', r"destinations\[1\]: set either"),
        ('[[destinations]]\nname = "a"\nurl = "https://me:secret@pacs/web"', r"destinations\[1\].url"),
        ('[[destinations]]\nname = "a"\nurl = "http://pacs/web"\ntls = {}', "https"),
        ('[[destinations]]\nname = "a"\nfolder = "a"\nkinds = ["heat"]', r"kinds\[1\]"),
        ('[[destinations]]\nname = "a"\nfolder = "a"\n' * 2, "the name a twice"),
        ('[tls]\ncertificate = "node.pem"', "trusted"),
        ('[pacs]\nae_title = "P"\nhost = "p"\nport = 1\nown_ae_title = "DICOM_AI"', "must differ"),
    ],
)
def test_load_settings_names_the_invalid_key_without_revealing_secrets(tmp_path, text, message):
    with pytest.raises(DicomAiError, match=message) as raised:
        load_settings_text(tmp_path, text)
    assert "secret" not in str(raised.value)


def test_override_options_validates_options_together_with_the_file():
    with pytest.raises(DicomAiError, match="senders must list"):
        NodeSettings().override_options(host="0.0.0.0", senders=[])
    settings = NodeSettings(port=104).override_options(
        host="::", senders=[parse_sender("PACS@192.0.2.0/24")], port=None
    )
    assert settings.port == 104
    assert settings.senders[0].matches_address("::ffff:192.0.2.7") and not settings.senders[0].matches_address(
        "198.51.100.7"
    )


def test_parse_destination_accepts_each_address_form_and_rejects_invalid_ones():
    assert parse_destination("MY PACS@[::1]:104").address == "MY PACS@::1:104"
    assert parse_destination("https://pacs.example.org/web/studies/").url == "https://pacs.example.org/web"
    assert parse_destination("./out").folder.name == "out"
    for text in ("PACS@host", "host:104", "PACS@host:0", "PACS@a..b:104", "https://me:secret@pacs/web"):
        with pytest.raises(DicomAiError) as raised:
            parse_destination(text)
        assert "secret" not in str(raised.value)
