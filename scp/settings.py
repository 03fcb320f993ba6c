"""The schema of the node's settings, and parsers for their command-line forms. This module has no heavy imports."""

import os
import re
from collections import Counter
from enum import StrEnum
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    SecretStr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from dicom_ai.errors import DicomAiError
from dicom_ai.io.config import format_validation_error
from dicom_ai.io.files import get_home_directory
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision
from dicom_ai.settings.reading import ReadingSettings
from reports.settings import DEFAULT_KINDS, ResultKind, ResultSettings
from scp.errors import DeliveryError, PeerCause

RESULTS_DIRECTORY_NAME = "results"  # in `data_dir`: the destination of a node that has none in its settings

_HL7_KINDS = (ResultKind.REPORT,)
_PEER_ADDRESS_PATTERN = re.compile(r"(?P<ae_title>.+)@\[?(?P<host>.+?)\]?:(?P<port>\d+)")


def _validate_ae_title(text: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", text.strip()):  # PS3.5 6.2
        raise ValueError(f"an AE title has 1 to 16 ASCII characters and no backslash, got {text!r}")
    return text.strip()


def _validate_host(text: str) -> str:
    """Return `text` if it is a host name or an IP address. The error omits it, as a pasted URL may hold a password."""
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*", text):
        raise ValueError("must be a host name or an IP address, without a port")
    return text


def _normalize_dicomweb_url(url: str) -> str:
    """Return the DICOMweb root of `url`. The errors omit the URL, as it may contain a password."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a DICOMweb root, such as https://pacs.example.org/dicom-web")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("must have no credentials, query or fragment; set user and password, or token, instead")
    return url.rstrip("/").removesuffix("/studies")


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Return `path` as an absolute path. A relative path starts at the settings file's directory, if there is one."""
    base_directory = info.context["base_directory"] if info.context else Path()
    return (base_directory / path.expanduser()).absolute()


type AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
type Host = Annotated[str, AfterValidator(_validate_host)]
type Port = Annotated[int, Field(ge=1, le=65535)]
type ListenPort = Annotated[int, Field(ge=0, le=65535)]  # 0 selects any free port
type LocalPath = Annotated[Path, AfterValidator(_resolve_path)]


class SettingsTable(BaseModel):
    """A table of the settings file. An unknown key is an error, because it is probably misspelt."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class SecretSource(SettingsTable):
    """The source of a password or token. A plain string in the settings becomes `text`."""

    text: SecretStr | None = None
    file: LocalPath | None = None
    env: str | None = None

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if sum(map(bool, (self.text, self.file, self.env))) != 1:
            raise ValueError('must be exactly one of a string, { file = "PATH" } and { env = "NAME" }')
        return self

    def read_value(self) -> str:
        """Return the secret. A file is read at every call, so a token can be renewed while the node runs."""
        if self.text:
            return self.text.get_secret_value()
        if self.file:
            location = str(self.file)
            try:
                value = self.file.read_text(encoding="utf-8-sig", errors="replace")
            except OSError as error:
                raise DeliveryError(f"cannot read {location}: {error.strerror}", PeerCause.NOT_ALLOWED) from error
        else:
            location, value = f"the environment variable {self.env}", os.environ.get(self.env or "", "")
        value = value.strip("\r\n")
        if not value or not value.isprintable():
            raise DeliveryError(f"{location} does not hold a password or token on one line", PeerCause.NOT_ALLOWED)
        return value


def _wrap_plain_secret(value: Any) -> Any:
    return {"text": value} if isinstance(value, str | SecretStr) else value


type Secret = Annotated[SecretSource, BeforeValidator(_wrap_plain_secret)]


class Tls(SettingsTable):
    """The PEM files for the node's side of a TLS connection."""

    certificate: LocalPath | None = None
    key: LocalPath | None = None  # needed if the key is not in the certificate file
    trusted: LocalPath | None = None  # the CA certificates that verify the peer; by default the system's

    @property
    def can_listen(self) -> bool:
        """Whether the files suffice for a server, which presents a certificate and verifies the client's."""
        return bool(self.certificate and self.trusted)


class Sender(SettingsTable):
    """A DICOM application that may connect to the node, and the address or network that it connects from."""

    ae_title: AeTitle
    address: IPvAnyNetwork

    def matches_address(self, address: str) -> bool:
        """Return whether `address`, which may be an IPv4-mapped IPv6 address, is in this sender's network."""
        parsed_address = ip_address(address)
        return (getattr(parsed_address, "ipv4_mapped", None) or parsed_address) in self.address


class Peer(SettingsTable):
    """A DICOM application that the node connects to."""

    ae_title: AeTitle
    host: Host
    port: Port
    tls: Tls | None = None

    def __str__(self) -> str:
        return f"{self.ae_title}@{self.host}:{self.port}"


class Pacs(Peer):
    """The archive to query and retrieve from.

    Retrievals use a separate AE title, `own_ae_title`, so that past studies never reach the node's port by accident.
    """

    own_ae_title: AeTitle = "DICOM_AI_PULL"
    move_port: Port | None = None  # the port that receives C-MOVE sub-operations; if unset, C-GET is used

    @model_validator(mode="after")
    def _validate_tls(self) -> Self:
        if self.move_port and self.tls and not self.tls.can_listen:
            raise ValueError(f"move_port={self.move_port} with tls requires tls.certificate and tls.trusted")
        return self


class Hl7Receiver(SettingsTable):
    """An HL7 v2 application that listens for MLLP. The facility and application names fill MSH-4 to MSH-6."""

    host: Host
    port: Port
    sending_facility: str = ""
    receiving_application: str = ""
    receiving_facility: str = ""

    def __str__(self) -> str:
        return f"HL7 at {self.host}:{self.port}"


class Destination(SettingsTable):
    """A receiver of results: C-STORE (`ae_title`, `host`, `port`), STOW-RS (`url`), `hl7` or a directory (`folder`)."""

    name: Annotated[str, Field(min_length=1)]
    ae_title: AeTitle | None = None
    host: Host | None = None
    port: Port | None = None
    url: Annotated[str, AfterValidator(_normalize_dicomweb_url)] | None = None
    hl7: Hl7Receiver | None = None
    folder: LocalPath | None = None
    tls: Tls | None = None
    user: str | None = None
    password: Secret | None = None
    token: Secret | None = None
    kinds: Annotated[tuple[ResultKind, ...], Field(min_length=1)] = DEFAULT_KINDS
    senders: tuple[AeTitle, ...] = ()  # if not empty, only the studies of these senders are delivered here
    compress: bool = True
    rejection_notes: bool = False  # whether to send a rejection note for a result that was replaced or withdrawn

    @model_validator(mode="before")
    @classmethod
    def _set_default_hl7_kinds(cls, keys: Any) -> Any:
        return {"kinds": _HL7_KINDS} | keys if isinstance(keys, dict) and keys.get("hl7") else keys

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        dicom_address = (self.ae_title, self.host, self.port)
        transport_count = sum(map(bool, (all(dicom_address), self.url, self.hl7, self.folder)))
        if any(dicom_address) != all(dicom_address) or transport_count != 1:
            raise ValueError("set either ae_title, host and port, or url, or hl7, or folder")
        if self.hl7 and self.kinds != _HL7_KINDS:
            raise ValueError(
                f"kinds ({', '.join(self.kinds)}) cannot be set with hl7, whose message is built from the report"
            )
        if self.hl7 and self.rejection_notes:
            raise ValueError("rejection_notes cannot be true with hl7, where a later message corrects an earlier one")
        if (self.user or self.password or self.token) and not self.url:
            raise ValueError("user, password and token require url")
        if bool(self.user) != bool(self.password) or (self.user and self.token):
            raise ValueError("set either user and password, or token")
        if self.tls and (self.folder or (self.url and urlsplit(self.url).scheme != "https")):
            raise ValueError("tls requires host, hl7 or an https url")
        return self

    @property
    def peer(self) -> Peer:
        """The DICOM application of a C-STORE destination."""
        return Peer.model_validate(self, from_attributes=True)

    @property
    def address(self) -> str:
        """The address as shown in messages and on the status page."""
        return str(self.url or self.hl7 or self.folder or self.peer)


class RuleAction(StrEnum):
    """The action for a study that matches a rule."""

    ANALYSE = "analyse"  # the default handling; later rules are not evaluated
    SILENT = "silent"
    PASS_OVER = "pass-over"


class Rule(SettingsTable):
    """A rule matches a study that meets all of its conditions. A condition on a missing attribute is not met."""

    name: Annotated[str, Field(min_length=1)]
    action: RuleAction
    models: tuple[str, ...] = ()  # bundle names; if not empty, the rule applies to these models only
    senders: tuple[AeTitle, ...] = ()
    stations: tuple[str, ...] = ()  # case-insensitive patterns, in which * matches any text
    descriptions: tuple[str, ...] = ()  # patterns of the same form, for the study description
    older_than_days: int | None = Field(None, ge=0)  # the study's age when it was first received
    age_under: int | None = Field(None, ge=1)  # the patient's age, in years
    age_over: int | None = Field(None, ge=0)
    sex: Literal["F", "M", "O"] | None = None
    patients: LocalPath | None = None  # a list or table of patient ids


class Limits(SettingsTable):
    """The table `[limits]`: resource limits, timeouts and retry counts."""

    associations: int = Field(32, ge=1, le=200)
    object_mb: int = Field(256, ge=1, le=256)  # the image reader accepts no larger file
    images_per_study: int = Field(64, ge=4, le=64)
    free_disk_mb: int = Field(2048, ge=0)  # reserved for the results of the studies already received
    analysis_s: float = Field(1800, gt=0)
    attempts: int = Field(3, ge=1)
    retry_s: float = Field(300, gt=0)  # the maximum delay between delivery attempts


class NodeModel(SettingsTable):
    """A model that the node runs. The results of a silent model are stored but not delivered."""

    model: str
    silent: bool = True


class NodeSettings(ReadingSettings):
    """The whole settings file, as the node reads it. docs/node.md explains each key."""

    model_config = SettingsTable.model_config

    model: str = DEFAULT_MODEL
    silent: bool = False
    other_models: tuple[NodeModel, ...] = ()
    rules: tuple[Rule, ...] = ()
    order: Literal["newest-first", "arrival"] = "newest-first"
    precision: Precision = Precision.FAST
    device: Device = Device.AUTO
    ae_title: AeTitle = "DICOM_AI"
    host: Host = "127.0.0.1"
    port: ListenPort = 11112
    status_port: ListenPort = 11180
    data_dir: LocalPath = Field(default_factory=lambda: get_home_directory().absolute() / "node")
    quiet_s: float = Field(15, ge=0)
    incomplete_quiet_s: float = Field(300, ge=0)
    keep_days: float = Field(7, ge=0)
    senders: tuple[Sender, ...] = ()
    destinations: tuple[Destination, ...] = ()
    tls: Tls | None = None
    pacs: Pacs | None = None
    limits: Limits = Limits()
    results: ResultSettings = ResultSettings()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if not self.senders and not is_loopback(self.host):
            raise ValueError(f"host {self.host} is not loopback, so senders must list who may send (or use `allow`)")
        if self.tls and not self.tls.can_listen:
            raise ValueError("tls requires certificate (the node's) and trusted (the CAs that verify its senders)")
        for name, count in Counter(destination.name for destination in self.destinations).items():
            if count > 1:
                raise ValueError(f"destinations has the name {name} twice")
        allowed_titles = {sender.ae_title for sender in self.senders}
        for destination in self.destinations:
            if allowed_titles and (unknown_titles := set(destination.senders) - allowed_titles):
                raise ValueError(
                    f"destination {destination.name} names {min(unknown_titles)}, which is not among senders"
                )
        if self.pacs and self.pacs.own_ae_title == self.ae_title:
            raise ValueError(
                f"pacs.own_ae_title must differ from ae_title ({self.ae_title}), "
                "or the node would analyse the studies that are pulled"
            )
        return self

    @property
    def models(self) -> tuple[NodeModel, ...]:
        """The primary model, followed by `other_models`."""
        return (NodeModel(model=self.model, silent=self.silent), *self.other_models)

    @property
    def effective_destinations(self) -> tuple[Destination, ...]:
        """The configured destinations, or a directory in `data_dir` if there are none."""
        return self.destinations or (
            Destination(name=RESULTS_DIRECTORY_NAME, folder=self.data_dir / RESULTS_DIRECTORY_NAME),
        )

    @property
    def secret_sources(self) -> list[SecretSource]:
        """The passwords and tokens of all destinations."""
        return [
            secret
            for destination in self.destinations
            for secret in (destination.password, destination.token)
            if secret
        ]

    @property
    def private_files(self) -> list[Path]:
        """The files that other users must not read: passwords, tokens, TLS keys and patient lists."""
        tls_settings = [table.tls for table in (self, self.pacs, *self.destinations) if table and table.tls]
        paths = [
            *(secret.file for secret in self.secret_sources),
            *(tls.key or tls.certificate for tls in tls_settings),
            *(rule.patients for rule in self.rules),
        ]
        return [path for path in paths if path]

    def resolve_destination(self, text: str | None) -> Destination:
        """Return the destination whose name or address is `text`, or the node on this machine if `text` is None."""
        if text is None:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
            return Destination(name="node", ae_title=self.ae_title, host=host, port=self.port, tls=self.tls)
        destinations_by_name = {destination.name: destination for destination in self.destinations}
        return destinations_by_name.get(text) or parse_destination(text)

    def override_kinds(self, kinds: tuple[ResultKind, ...]) -> Self:
        """Return a copy in which every destination receives `kinds`, except HL7 destinations, which need the report."""
        destinations = [
            destination if destination.hl7 else destination.model_copy(update={"kinds": kinds})
            for destination in self.effective_destinations
        ]
        return self.override_options(destinations=destinations)

    def override_options(self, **options: Any) -> Self:
        """Return a validated copy in which `options` replace the settings. None and an empty list mean "not set"."""
        overrides = {key: value for key, value in options.items() if value not in (None, [])}
        try:
            return self.model_validate(dict(self) | overrides)
        except ValidationError as error:
            raise DicomAiError(format_validation_error(error)) from None


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address. The only host name that counts as one is "localhost"."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_peer_address(text: str) -> dict[str, str]:
    """Return the settings keys ae_title, host and port for `text`, which has the form AE@HOST:PORT."""
    if not (match := _PEER_ADDRESS_PATTERN.fullmatch(text)):
        raise DicomAiError(f"'{text}' is not AE@HOST:PORT.")
    return match.groupdict()


def parse_destination(text: str) -> Destination:
    """Return the destination for `text`: AE@HOST:PORT, a DICOMweb root, or a directory path that contains a slash."""
    if re.match(r"https?://", text):
        fields: dict[str, Any] = {"url": text}
    elif "/" in text:
        fields = {"folder": text}
    elif match := _PEER_ADDRESS_PATTERN.fullmatch(text):
        fields = match.groupdict()
    else:
        raise DicomAiError(f"'{text}' is none of AE@HOST:PORT, https://HOST/dicom-web and ./DIRECTORY.")
    try:
        return Destination(name=text, **fields)
    except ValidationError as error:
        raise DicomAiError(f"The destination is invalid. {format_validation_error(error)}") from None


def parse_sender(text: str) -> Sender:
    """Return the sender for `text`, which has the form AE@ADDRESS. The address may be a network."""
    ae_title, _, address = text.rpartition("@")
    try:
        return Sender.model_validate({"ae_title": ae_title, "address": address})
    except ValidationError as error:
        raise DicomAiError(f"'{text}' is not AE@ADDRESS. {format_validation_error(error)}") from None
