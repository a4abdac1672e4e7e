"""The chain of modules that a sentence-transformers model lists, read as that library reads it."""

from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import PurePosixPath
from platform import python_version

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from graphmill.hf import settings as saved
from graphmill.hf.repositories import Repository
from graphmill.hf.settings import SCORES, SENTENCE, TOKENS, parse

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"

_ENCODER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OLDER_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_STAGES: dict[str, type[saved.StageSettings]] = {
    "Pooling": saved.PoolingSettings,
    "Dense": saved.DenseSettings,
    "Normalize": saved.NormalizeSettings,
    "LayerNorm": saved.LayerNormSettings,
    "Dropout": saved.DropoutSettings,
}


@dataclass(frozen=True)
class Stage:
    """A module after the transformer."""

    folder: str
    settings: saved.StageSettings

    @property
    def reads(self) -> str:
        if isinstance(self.settings, saved.DenseSettings | saved.NormalizeSettings):
            return self.settings.module_input_name
        return TOKENS if isinstance(self.settings, saved.PoolingSettings) else SENTENCE

    @property
    def writes(self) -> str:
        if isinstance(self.settings, saved.DenseSettings | saved.NormalizeSettings):
            return self.settings.module_output_name or self.reads
        return SENTENCE


@dataclass(frozen=True)
class Chain:
    """With its defaults, what a model has that was saved by transformers alone."""

    model: saved.ModelSettings = field(default_factory=saved.ModelSettings)
    encoder: saved.EncoderSettings = field(
        default_factory=lambda: saved.EncoderSettings("sequence-classification")
    )
    stages: list[Stage] = field(default_factory=list)

    @property
    def is_cross_encoder(self) -> bool:
        return self.model.model_type == "CrossEncoder"

    @property
    def result(self) -> str:
        return SCORES if self.is_cross_encoder else SENTENCE

    @property
    def prompt(self) -> str:
        name = self.model.default_prompt_name
        return "" if name is None else self.model.prompts.get(name) or ""

    @property
    def dimensions(self) -> int:
        """How many of an embedding's numbers are kept, or 0 for all."""
        return 0 if self.is_cross_encoder else self.model.truncate_dim or 0

    @property
    def score_count(self) -> int | None:
        """How many scores a Dense layer gives, if the transformer's own head does not."""
        for stage in reversed(self.stages):
            if isinstance(stage.settings, saved.DenseSettings) and stage.writes == SCORES:
                return stage.settings.out_features
        return None


def read_chain(repository: Repository) -> Chain | None:
    """None for a model that sentence-transformers, too, would load without its settings files."""
    listed = repository.json(MODULES_FILE) or []
    entries = parse(repository, MODULES_FILE, listed, list[saved.ModuleEntry])
    if not entries:
        return None
    model = parse(repository, MODEL_FILE, repository.json(MODEL_FILE), saved.ModelSettings)
    first, *others = kinds = [_kind(entry) for entry in entries]
    if first != "Transformer" or entries[0].path or not set(others) <= set(_STAGES):
        raise repository.unsupported(
            MODULES_FILE,
            f"it is made of {', '.join(kinds)}; expected a Transformer in the top folder, "
            f"and then only {', '.join(_STAGES)}",
        )
    chain = Chain(model, _encoder(repository), [_stage(repository, e) for e in entries[1:]])
    if not others and not chain.is_cross_encoder and chain.encoder.handover[1] != SENTENCE:
        return None
    _check_model(repository, model)
    _check_connected(repository, chain)
    return chain


def _kind(entry: saved.ModuleEntry) -> str:
    """Somebody's own `Pooling` is not the library's."""
    is_library = entry.type.startswith("sentence_transformers.")
    return entry.type.rpartition(".")[2] if is_library else entry.type


def _encoder(repository: Repository) -> saved.EncoderSettings:
    files = ((path, content) for path in _ENCODER_FILES if (content := repository.json(path)))
    path, content = next(files, (_ENCODER_FILES[0], {}))
    content = dict(parse(repository, path, content, dict))
    for older, name in _OLDER_NAMES.items():
        options = parse(repository, path, content.pop(older, content.get(name, {})), dict)
        # The library never lets a model grant itself this, either.
        content[name] = {key: value for key, value in options.items() if key != "trust_remote_code"}
    encoder = parse(repository, path, content, saved.EncoderSettings)
    if encoder.modality_config and encoder.modality_config.message is not None:
        raise repository.unsupported(path, "`modality_config` sends texts through a chat template")
    if encoder.text.truncation is False:
        raise repository.unsupported(path, "`processing_kwargs` turns `truncation` off")
    return encoder


def _stage(repository: Repository, entry: saved.ModuleEntry) -> Stage:
    folder = PurePosixPath(entry.path)
    if folder.is_absolute() or ".." in folder.parts:
        raise repository.unsupported(MODULES_FILE, f"the path {entry.path!r} leaves the model")
    path, kind = f"{folder}/config.json", _STAGES[_kind(entry)]
    if kind is saved.PoolingSettings and not repository.json(path):
        raise repository.unsupported(path, "the file is missing, so the pooling mode is unknown")
    return Stage(str(folder), parse(repository, path, repository.json(path), kind))


def _check_model(repository: Repository, model: saved.ModelSettings) -> None:
    # An embedder always has the last two, which are empty unless saved.
    if model.default_prompt_name not in (None, *model.prompts, "query", "document"):
        raise repository.unsupported(
            MODEL_FILE,
            f"`default_prompt_name` is {model.default_prompt_name!r}, which no prompt is",
        )
    for name, needed in (model.requirements or {}).items():
        specifier = needed if isinstance(needed, str) else needed.specifier
        # What that library would do is covered by the settings that are known here.
        if name.replace("_", "-") != "sentence-transformers" and not _is_met(name, specifier):
            raise repository.unsupported(MODEL_FILE, f"`requirements` asks for {name}{specifier}")


def _is_met(name: str, specifier: str) -> bool:
    try:
        found = python_version() if name == "python" else version(name.replace("pytorch", "torch"))
        return SpecifierSet(specifier, prereleases=True).contains(found)
    except (PackageNotFoundError, InvalidSpecifier):
        return False


def _check_connected(repository: Repository, chain: Chain) -> None:
    """Each module must find what it reads, and the last result must be one row a text."""
    output, name = chain.encoder.handover
    per_token = {name: output == "last_hidden_state"}
    for stage in chain.stages:
        pools = isinstance(stage.settings, saved.PoolingSettings)
        if stage.reads not in per_token or (pools and not per_token[stage.reads]):
            raise repository.unsupported(
                MODULES_FILE, f"{stage.folder} reads {stage.reads!r}, which no module before gives"
            )
        per_token[stage.writes] = per_token[stage.reads] and not pools
    if per_token.get(chain.result, True):
        raise repository.unsupported(MODULES_FILE, f"no module gives a text's {chain.result!r}")
