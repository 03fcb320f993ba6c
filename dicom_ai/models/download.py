"""The files of a published model: downloaded from a pinned git commit or copied in, and verified by their blob ids."""

import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, Self, override

import cv2
import numpy as np
import requests
from requests.adapters import HTTPAdapter
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import InvalidHeader, MaxRetryError

from dicom_ai.arrays import UInt16Array
from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import get_home_directory, write_atomic
from dicom_ai.io.http import create_session, describe_html_page, format_http_status, get_retry_delay_s
from dicom_ai.mammogram.views import Side, View

MAX_RETRIES = 4
MAX_RETRY_AFTER_S = 120  # if the server asks for a longer delay, the user runs the command again later
TIMEOUT_S = 60
_OFFLINE_HINT = "With no internet, copy the files to this machine and see 'dicom-ai models import'."

log = logging.getLogger(__name__)


class MissingFileError(DicomAiError):
    """A mirror or a directory lacks one file. It may still have the others."""


@dataclass(frozen=True, eq=False)
class Repository:
    """A public git repository at one commit, which has a published model's weights and sample images."""

    name: str  # on GitHub
    commit: str
    blob_ids: Mapping[str, str]  # by path
    licence: str
    citation: str
    mirror_variable: str  # the environment variable that overrides `base_url`
    subdirectory: str = ""  # of the downloads directory

    @property
    def base_url(self) -> str:
        """The URL to which a file's path is appended."""
        default_url = f"https://raw.githubusercontent.com/{self.name}/{self.commit}"
        return os.environ.get(self.mirror_variable, default_url).rstrip("/")

    @property
    def download_directory(self) -> Path:
        """The local copy. It has the repository's layout, so it can be imported on a machine with no internet."""
        return get_home_directory() / "downloads" / self.subdirectory

    @property
    def licence_notice(self) -> str:
        """The text that is shown when these files are installed."""
        return (
            f"NYU's weights and sample images are under the GNU Affero General Public License v3 ({self.licence}), "
            f"not under dicom-ai's licence: https://github.com/{self.name}/blob/{self.commit}/LICENSE\n"
            f"Cite {self.citation}."
        )

    def has_content(self, path: str, content: bytes) -> bool:
        """Return whether `content` has the blob id of the repository's file at `path`."""
        return compute_blob_id(content) == self.blob_ids[path]


class _RateLimitRetry(Retry):
    """Retries a request to a busy server, unless its Retry-After header exceeds `MAX_RETRY_AFTER_S`."""

    @override
    def get_retry_after(self, response: BaseHTTPResponse) -> float | None:
        try:
            return super().get_retry_after(response)
        except InvalidHeader:
            return None  # the exponential backoff applies

    @override
    def increment(self, method: str | None = None, url: str | None = None, *args: Any, **kwargs: Any) -> Self:
        retry = super().increment(method, url, *args, **kwargs)
        if (response := kwargs.get("response")) is not None:
            delay_s = self.get_retry_after(response) or retry.get_backoff_time()
            if delay_s > MAX_RETRY_AFTER_S:
                raise MaxRetryError(kwargs["_pool"], url)  # urllib3 then returns the response
            log.warning("The server is busy. Retrying in %.0f s.", delay_s)
        return retry


# Connection, TLS and read errors are reported at once, because each has a message that tells the user what to do.
_RETRY = _RateLimitRetry(
    total=MAX_RETRIES,
    connect=0,
    read=False,
    other=0,
    status_forcelist=[HTTPStatus.TOO_MANY_REQUESTS],
    backoff_factor=5,
    raise_on_status=False,
)


def compute_blob_id(content: bytes) -> str:
    """Return the git blob id of `content`."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def find_local_file(directory: Path, path: str) -> Path | None:
    """Return the repository file `path` if it is directly in `directory`, or at that relative path below it."""
    return next((file for file in (directory / PurePosixPath(path).name, directory / path) if file.is_file()), None)


def download_file(repository: Repository, path: str) -> Path:
    """Download the file at `path` in `repository`, unless a valid copy exists, and return its local path."""
    target, url = repository.download_directory / path, f"{repository.base_url}/{path}"
    if target.is_file() and repository.has_content(path, target.read_bytes()):
        return target
    response = _send_request(url)
    status = format_http_status(response.status_code)
    if (delay_s := get_retry_delay_s(response)) is not None:
        raise DicomAiError(
            f"The server of {url} is busy ({status}), and asks for a pause of {delay_s:.0f} s. "
            "Run the command again after that to resume."
        )
    if page := describe_html_page(response.content):
        raise DicomAiError(f"{url} returned {page}, with {status}. Check that your network allows it. {_OFFLINE_HINT}")
    if not response.ok:
        error_type = MissingFileError if response.status_code == HTTPStatus.NOT_FOUND else DicomAiError
        raise error_type(f"Could not download {url}: {status}. {_OFFLINE_HINT}")
    if not repository.has_content(path, response.content):
        raise DicomAiError(f"The download of {path} is corrupt: its blob id is not NYU's. Run the command again.")
    write_atomic(target, response.content, unique_temp_name=True, shareable=True)
    return target


def read_sample_image(repository: Repository, path: str, directory: Path | None) -> UInt16Array:
    """Return the sample image at `path` in `repository`, read from `directory` or, if that is None, downloaded.

    The image uses all 16 bits, and a right breast faces left.
    """
    file = download_file(repository, path) if directory is None else find_local_file(directory, path)
    if file is None:
        raise MissingFileError(f"{directory} lacks {PurePosixPath(path).name}. It must hold the model's sample images.")
    content = file.read_bytes()
    if not repository.has_content(path, content):
        raise DicomAiError(f"{file} is not NYU's sample image: it has another blob id. Copy it again.")
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED), np.uint16)


def orient_sample_image(pixel_array: UInt16Array, view: View) -> UInt16Array:
    """Return the sample `pixel_array` of `view` in working orientation, in which either breast faces right."""
    return pixel_array if view.side is Side.LEFT else pixel_array[:, ::-1]


def _send_request(url: str) -> requests.Response:
    try:
        with create_session() as session:
            for adapter in session.adapters.values():
                if isinstance(adapter, HTTPAdapter):
                    adapter.max_retries = _RETRY
            return session.get(url, timeout=TIMEOUT_S)
    except requests.exceptions.SSLError as error:
        raise DicomAiError(
            f"Could not download {url} over a trusted connection: {error}\n"
            f"If your network inspects HTTPS, add its certificate authority to this system's store. {_OFFLINE_HINT}"
        ) from error
    except requests.exceptions.ProxyError as error:
        raise DicomAiError(f"Could not download {url} through the proxy: {error}\n{_OFFLINE_HINT}") from error
    except (requests.RequestException, ValueError) as error:
        raise DicomAiError(
            f"Could not download {url}: {error}\nRun the command again to resume. {_OFFLINE_HINT}"
        ) from error
