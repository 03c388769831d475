"""Writing an export so that a failure leaves existing files as they were."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to write to. On success it replaces `path`, and so do the files beside it."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot export to {path}, which is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot export to {path}: there is no folder {target.parent}")
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        # The main file comes last, since it refers to the others.
        for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
            file.replace(target.with_name(file.name))
