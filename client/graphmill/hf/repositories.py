"""A model's files, in a folder or on the hub, fixed at one revision."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from logging import ERROR
from pathlib import Path
from typing import Any

from graphmill.files.cache import cache_key, file_digest
from graphmill_models.errors import Conflict, InvalidGraph, NotFound, Unauthorized, Unavailable
from graphmill_models.items.recipes import Recipe

ADAPTER_FILE = "adapter_config.json"

_DEFINING_FILES = ("config.json", ADAPTER_FILE)
_MODEL_SUFFIXES = (".bin", ".jinja", ".json", ".model", ".safetensors", ".txt")
_EXPORT_IT = "Export the model with torch.export, and add the .pt2"


def installed(*libraries: str) -> list[str]:
    """The versions of these libraries, without importing them."""
    try:
        return list(map(version, libraries))
    except PackageNotFoundError as error:
        raise InvalidGraph(f"hf: models need {error.name}: pip install 'graphmill[hf]'") from None


@dataclass(frozen=True)
class Repository:
    name: str
    """A hub name, or a folder's absolute path."""
    revision: str
    """The hub's commit, or a digest of the folder."""
    merged_in: str = ""
    """For an adapter: the folder that holds the whole model, whose files are read instead."""

    @classmethod
    def find(cls, name: str) -> "Repository":
        """A folder wins over a hub model of the same name. `NAME@REVISION` pins the latter."""
        folder = Path(name).expanduser()
        if name and folder.is_dir():
            if not any((folder / file).is_file() for file in _DEFINING_FILES):
                raise InvalidGraph(
                    f"{name} has no config.json; expected a folder that save_pretrained wrote"
                )
            return cls(str(folder.resolve()), next(_folder_digests(folder)))
        if name.startswith(("/", ".", "~")):
            raise NotFound(f"the model folder {name} does not exist")
        name, _, revision = name.partition("@")
        config = next(filter(None, map(cls(name, revision or "main").file, _DEFINING_FILES)), None)
        if config is None:
            raise NotFound(
                f"hf:{name} is not a folder, nor a model on the hub with a config.json. "
                "Check its spelling; a private model needs HF_TOKEN"
            )
        # The hub's cache keeps a revision's files in a folder named after the commit.
        return cls(name, config.parent.name)

    @classmethod
    def of(cls, recipe: Recipe) -> "Repository":
        """The model that a stored graph came from, for a recipe that is not whole."""
        repository, folder = cls(recipe.model, recipe.revision), Path(recipe.model)
        if repository.is_folder and not folder.is_dir():
            raise NotFound(
                f"this graph was added from the folder {folder}, which is not on this machine. "
                "Copy the folder here, for its tokenizer or image settings"
            )
        if repository.is_folder and recipe.revision not in _folder_digests(folder):
            raise Conflict(
                f"the folder {folder} has changed since this graph was added from it, so its "
                "tokenizer or image settings may be another model's. Put the old files back, or "
                "add the model again with replace=True"
            )
        return repository

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def is_adapter(self) -> bool:
        return self.file(ADAPTER_FILE) is not None

    @property
    def is_offline(self) -> bool:
        """A settings file that was never downloaded then looks like one that does not exist."""
        if self.is_folder:
            return False
        from huggingface_hub import constants

        return bool(constants.HF_HUB_OFFLINE)

    def file(self, path: str) -> Path | None:
        if self.is_folder or self.merged_in:
            return found if (found := Path(self.merged_in or self.name, path)).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, path, revision=self.revision))
        except errors.GatedRepoError:
            raise Unauthorized(
                f"hf:{self.name} is gated: accept its terms on the hub, then set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise NotFound(f"hf:{self.name} has no revision {self.revision}") from None
        except (
            errors.RemoteEntryNotFoundError,
            errors.RepositoryNotFoundError,
            errors.HFValidationError,
        ):
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            # A mirror's plain 404 reaches here as the cause. Offline, the cache is all there is.
            cause = error.__cause__ or error
            absent = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
            if absent or (self.is_offline and path != "config.json"):
                return None
            reason = str(cause).strip().partition("\n")[0]
            raise Unavailable(f"cannot fetch {path} of hf:{self.name}: {reason}") from None

    def json(self, path: str) -> Any:
        """A settings file's content, which is empty where there is no such file."""
        if (file := self.file(path)) is None:
            return {}
        try:
            return json.loads(file.read_bytes())
        except ValueError as error:
            raise InvalidGraph(f"{path} of hf:{self.name} is not JSON: {error}") from None

    def unsupported(self, path: str, reason: str, advice: str = _EXPORT_IT) -> InvalidGraph:
        return InvalidGraph(
            f"cannot apply {path} of hf:{self.name}: {reason}. Without that its answers could "
            f"differ from its library's. {advice}"
        )

    def pretrained(self, loader: Any, **options: Any) -> Any:
        """Loads with one of transformers' classes. Code that comes with a model never runs."""
        revision = {} if self.is_folder or self.merged_in else {"revision": self.revision}
        try:
            with quietly():
                return loader.from_pretrained(
                    self.merged_in or self.name, trust_remote_code=False, **revision, **options
                )
        except Exception as error:
            # Each library underneath has errors of its own for a missing or damaged file.
            raise InvalidGraph(f"cannot load hf:{self.name}: {error}") from error


def _folder_digests(folder: Path) -> Iterator[str]:
    """Today's digest, and then the one that version 0.1 gave the same folder.

    They cover sentence-transformers' modules, but not a trainer's checkpoints.
    """
    listing = folder / "modules.json"
    listed = listing.read_bytes() if listing.is_file() else b""
    modules = [path for path in folder.iterdir() if b'"' + os.fsencode(path.name) in listed]
    within = [path for module in modules for path in module.rglob("*")]
    usual = {*folder.glob("*"), *folder.glob("[0-9]*_*/*")}
    for paths in ({*usual, *within}, {path for path in usual if path.suffix != ".jinja"}):
        files = [p for p in sorted(paths) if p.suffix in _MODEL_SUFFIXES and p.is_file()]
        yield cache_key([(str(path.relative_to(folder)), file_digest(path)) for path in files])


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' loading reports. What matters in them is raised as an error."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(level)
