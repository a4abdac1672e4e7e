"""The output: a folder that transformers loads, or peft for an adapter."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphmill.files.writers import check_writable
from graphmill.hf.adapters import TRAINING_FILE
from graphmill_models.errors import InvalidInput


def check(folder: Path) -> list[str]:
    """Gives the files of an earlier output there, which are all that may be replaced."""
    if not folder.exists():
        check_writable(folder)
        return []
    if not folder.is_dir():
        raise InvalidInput(f"the output {folder} is a file; a model is written as a folder")
    check_writable(folder / TRAINING_FILE)
    if not any(not name.startswith(".") for name in os.listdir(folder)):
        return []
    try:
        return [
            Path(name).name for name in json.loads((folder / TRAINING_FILE).read_bytes())["files"]
        ]
    except (OSError, ValueError, KeyError, TypeError):
        raise InvalidInput(
            f"the output {folder} holds files that no fine-tuning wrote; choose another folder"
        ) from None


def check_is_not_base(folder: Path, model: str) -> None:
    """The base may itself be an earlier output, which `check` would let go."""
    if str(folder.resolve()) == model:
        raise InvalidInput(f"the output {folder} is the model that is trained; choose another")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Nothing changes until every new file is whole."""
    earlier = check(folder)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as temporary:
        yield (staged := Path(temporary))
        for name in earlier:
            (folder / name).unlink(missing_ok=True)
        # First, so that after an interruption the folder is still known for an output.
        for file in sorted(staged.iterdir(), key=lambda file: file.name != TRAINING_FILE):
            file.replace(folder / file.name)
