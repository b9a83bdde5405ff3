"""Dataset downloads, from an HTTPS server on loopback."""

import gzip
import hashlib
import shutil
import subprocess
import threading
import urllib.request
from functools import partial
from http.server import HTTPSServer, SimpleHTTPRequestHandler

import pytest
from torchvision import datasets

from trainables.data import digits, loading
from trainables.data.tasks import DataPaths
from trainables.errors import UserError


def create_certificate(name, *options):
    command = "openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    outputs = ["-noenc", "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    subprocess.run([*command.split(), *outputs, *options], check=True, capture_output=True)


@pytest.fixture
def mirror(digit_data_directory, tmp_path, monkeypatch):
    """Serve all datasets over HTTPS on loopback. The root CA has no Subject Key Identifier."""
    no_key_ids = ["-addext", "subjectKeyIdentifier=none", "-addext", "authorityKeyIdentifier=none"]
    create_certificate(
        "root",
        *no_key_ids,
        "-addext",
        "keyUsage=critical,keyCertSign",
        "-addext",
        "basicConstraints=critical,CA:TRUE",
    )
    create_certificate(
        "server",
        *("-CA", "root.pem", "-CAkey", "root.key", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-addext", "authorityKeyIdentifier=DER:30:03:80:01:01"),  # any keyid
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "root.pem"))
    served_directory = shutil.copytree(digit_data_directory, tmp_path / "served")
    for path in (served_directory / "MNIST" / "raw").iterdir():
        (served_directory / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    handler = partial(SimpleHTTPRequestHandler, directory=served_directory)
    server = HTTPSServer(("127.0.0.1", 0), handler, certfile="server.pem", keyfile="server.key")
    url = f"https://127.0.0.1:{server.server_port}/"
    md5 = {
        path.name: hashlib.md5(path.read_bytes()).hexdigest()
        for path in served_directory.glob("*.*")
    }
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets.MNIST, "mirrors", [url])
    monkeypatch.setattr(
        datasets.MNIST, "resources", [(name, md5[name]) for name in md5 if ".gz" in name]
    )
    for dataset_class in (datasets.USPS, datasets.SVHN):
        split_list = {
            split: [url + name, name, md5.get(name)]
            for split, (_, name, _) in dataset_class.split_list.items()
        }
        monkeypatch.setattr(dataset_class, "split_list", split_list)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield served_directory
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("task", ["usps-mnist", "mnist-usps", "svhn-mnist"])
def test_missing_files_are_downloaded(mirror, digit_data_directory, tmp_path, task):
    downloaded = loading.load_splits(task, DataPaths(tmp_path / "new"))
    assert (
        downloaded.fingerprint
        == loading.load_splits(task, DataPaths(digit_data_directory)).fingerprint
    )


@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_failed_download_leaves_no_files(mirror, tmp_path, fault):
    (mirror / "usps.bz2").unlink()
    if fault == "truncated":
        (mirror / "usps.bz2").write_bytes(b"BZh")
    with pytest.raises(UserError, match=r"usps\.bz2 is missing and could not be downloaded"):
        loading.load_splits("usps-mnist", DataPaths(tmp_path / "new"))
    assert not list((tmp_path / "new").iterdir())


def test_download_relaxes_only_strict_verification_and_only_for_itself(mirror, monkeypatch):
    monkeypatch.setattr(urllib.request, "_opener", None)  # it caches the trusted CAs
    digits.read_dataset("usps", "test", mirror / "trusted")
    url = datasets.USPS.split_list["test"][0]
    with pytest.raises(OSError, match="Missing Subject Key Identifier"):
        urllib.request.urlopen(url)
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED"):
        digits.read_dataset("usps", "test", mirror / "untrusted")


@pytest.mark.parametrize("name", ["usps", "mnist", "svhn"])
@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\nBZh", "IncompleteRead"),
        (b"\r\n", "BadStatusLine"),
    ],
    ids=["truncated chunk", "blank status line"],
)
def test_malformed_response_is_a_user_error(name, response, cause, mirror, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", lambda self: self.wfile.write(response))
    with pytest.raises(UserError, match=f"could not be downloaded .*{cause}.*Repeat the command"):
        digits.read_dataset(name, "train", data_directory := mirror / "new")
    assert not list(data_directory.iterdir())
