"""Storage for checkpoints and artifacts, in a local directory or an object store bucket."""

import re
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainables.errors import UserError

PARTIAL_SUFFIX = re.compile(r"\.[0-9a-f]{32}\.partial$")


@dataclass(frozen=True)
class FileStore:
    """Named files under `uri`, which is an absolute path or a URI that pyarrow supports."""

    uri: str

    @contextmanager
    def _open_filesystem(self) -> Iterator[tuple[Any, str]]:
        from pyarrow import fs

        try:
            is_local = self.uri.startswith("/")
            yield (
                (fs.LocalFileSystem(), self.uri) if is_local else fs.FileSystem.from_uri(self.uri)
            )
        except ValueError as error:  # pyarrow raises it for an unsupported URI
            raise OSError(str(error)) from None

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        """Return up to `size` bytes of `name` from offset `start`, or None if it is missing."""
        with (
            suppress(FileNotFoundError),
            self._open_filesystem() as (filesystem, directory),
            filesystem.open_input_file(f"{directory}/{name}") as file,
        ):
            file.seek(start)
            return file.read(size)
        return None

    def write(self, name: str, content: bytes) -> None:
        """Write `content` to the file `name` atomically."""
        # The name is unique because a worker that was declared dead may still be writing.
        partial_name = f"{name}.{uuid.uuid4().hex}.partial"
        with self._open_filesystem() as (filesystem, directory):
            try:
                # A bucket needs no directories, and creating one needs bucket-wide permissions.
                if filesystem.type_name == "local":
                    filesystem.create_dir(directory)
                with filesystem.open_output_stream(f"{directory}/{partial_name}") as file:
                    file.write(content)
                filesystem.move(f"{directory}/{partial_name}", f"{directory}/{name}")
            except OSError:
                self.delete_file(partial_name)
                raise

    def delete_file(self, name: str) -> None:
        """Delete the file `name`, and ignore any error."""
        with suppress(OSError), self._open_filesystem() as (filesystem, directory):
            filesystem.delete_file(f"{directory}/{name}")

    def delete_files(self, names: Collection[str]) -> None:
        """Delete the files in `names` and their partial writes, then the directory if empty."""
        from pyarrow import fs

        with suppress(OSError), self._open_filesystem() as (filesystem, directory):
            for entry in filesystem.get_file_info(fs.FileSelector(directory)):
                if PARTIAL_SUFFIX.sub("", entry.base_name) in names:
                    filesystem.delete_file(entry.path)
            if filesystem.type_name == "local":
                Path(directory).rmdir()
            elif not filesystem.get_file_info(fs.FileSelector(directory)):
                filesystem.delete_dir(directory)

    def check_writable(self) -> None:
        """Raise `UserError` if a file cannot be written under `uri`."""
        probe_name = f"uda-tuner-probe-{uuid.uuid4().hex}"
        try:
            self.write(probe_name, b"")
        except OSError as error:
            raise UserError(f"--storage: cannot write to {self.uri}: {error}") from None
        self.delete_file(probe_name)
