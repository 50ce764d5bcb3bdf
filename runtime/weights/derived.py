"""Keeps the small files that are made from a model's own, where every process on the host can read them."""

import atexit
import hashlib
import shutil
import tempfile
import uuid
from pathlib import Path

from warmstate.runtime.protocol.errors import StartupError, first_line


def derived_folder(kind: str, contents: dict[str, bytes]) -> Path:
    """Gives a folder with these files, which is named after its contents and so never stale.

    It lies in the hub client's cache, or is temporary if that cannot be written.
    """
    from huggingface_hub import constants

    name = hashlib.sha256(b"".join(contents.values())).hexdigest()[:32]
    try:
        return _write(Path(constants.HF_ASSETS_CACHE, "warmstate", kind, name).absolute(), contents)
    except OSError:
        return _write_temporary(contents)


def _write(folder: Path, contents: dict[str, bytes]) -> Path:
    """Writes each file that is absent or has been changed. Another process sees all of a file or none."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        path = folder / name
        if path.exists() and path.read_bytes() == content:
            continue
        partial = folder / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return folder


def _write_temporary(contents: dict[str, bytes]) -> Path:
    try:
        folder = Path(tempfile.mkdtemp(prefix="warmstate-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return _write(folder, contents)
    except OSError as error:
        raise StartupError(f"found no folder to write the model's tokenizer to: {first_line(error)}") from error
