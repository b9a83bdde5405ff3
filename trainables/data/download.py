"""Dataset downloads through torchvision, which provides the URLs and verifies the checksums."""

import socket
import ssl
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

from trainables.errors import UserError, add_error_context, check_writable

TIMEOUT_SECONDS = 30


@contextmanager
def _configure_urllib() -> Iterator[None]:
    """Set the timeout and the TLS context, for which torchvision has no parameters."""
    context = ssl.create_default_context()
    # Strict mode rejects TWCA Global Root CA, which has no Subject Key Identifier and is common in
    # Taiwan, where USPS is hosted. The chain, the host name and the checksum are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    previous_opener = urllib.request._opener  # type: ignore[attr-defined]
    previous_timeout = socket.getdefaulttimeout()
    handler = urllib.request.HTTPSHandler(context=context)
    urllib.request.install_opener(urllib.request.build_opener(handler))
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        urllib.request.install_opener(previous_opener)
        socket.setdefaulttimeout(previous_timeout)


def download_dataset(name: str, split: str, data_directory: Path, missing_path: Path) -> None:
    """Download a `split` of the digit dataset `name` to `data_directory`, leaving no partial files.

    Error messages name `missing_path` as the file that was needed.
    """
    with add_error_context(f"{missing_path} is missing"):
        check_writable(data_directory)
    from torchvision import datasets

    if sys.stderr.isatty():
        print(f"Downloading {name.upper()} to {data_directory}", file=sys.stderr)
    split_option = {"split": split} if name == "svhn" else {"train": split == "train"}
    data_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_directory, prefix=".download-") as staging_directory:
        try:
            with _configure_urllib():
                getattr(datasets, name.upper())(staging_directory, download=True, **split_option)
        except (OSError, RuntimeError, HTTPException) as error:
            cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
            raise UserError(
                f"{missing_path} is missing and could not be downloaded ({cause}). "
                "Repeat the command, or set --data to a directory that contains the file."
            ) from None
        # torchvision downloads both MNIST splits together, so some files may exist already.
        for path in [path for path in Path(staging_directory).rglob("*") if path.is_file()]:
            destination = data_directory / path.relative_to(staging_directory)
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                path.rename(destination)
