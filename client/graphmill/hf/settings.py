"""What sentence-transformers saves beside a model, as far as Graphmill can reproduce it.

Each struct lists every setting of its file, and each type every value that is applied. Anything
else is refused, because a setting that is skipped gives other answers without a sign.
"""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from graphmill.hf.repositories import Repository
from graphmill_models.items.recipes import TokenizerOptions, Truncation

Count = Annotated[int, Meta(gt=0)]
Dtype = Literal["auto", "float32", "float16", "bfloat16"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Output = Literal["last_hidden_state", "pooler_output", "logits"]

TOKENS, SENTENCE, SCORES = "token_embeddings", "sentence_embedding", "scores"
"""The names under which modules hand their results on."""


class Saved(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Requirement(Saved, frozen=True):
    specifier: str = ""
    reason: str = ""


class ModelSettings(Saved, frozen=True):
    """config_sentence_transformers.json"""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None
    keep_in_fp32_modules: list[str] | None = None
    requirements: dict[str, str | Requirement] | None = None
    # These leave the answers of `encode` and `predict` as they are.
    similarity_fn_name: Any = None
    saved_by: Any = field(default=None, name="__version__")


class ModuleEntry(Saved, frozen=True):
    """An entry of modules.json"""

    type: str
    path: str
    name: str = ""
    idx: int = 0
    kwargs: list[str] = []
    """Which of a caller's own arguments reach the module. Graphmill passes none."""


class Call(Saved, frozen=True):
    method: Literal["forward"]
    method_output_name: Output


class Modalities(Saved, frozen=True):
    text: Call
    message: Any = None
    """Present if texts go through the tokenizer's chat template."""


class ModelOptions(Saved, frozen=True, omit_defaults=True):
    dtype: Dtype | None = None
    torch_dtype: Dtype | None = None
    attn_implementation: Literal["eager", "sdpa"] | None = None


class TextProcessing(Saved, frozen=True, omit_defaults=True):
    max_length: Count | None = None
    truncation: Truncation | bool | None = None
    add_special_tokens: bool | None = None
    padding: Literal["longest"] | bool | None = None


class Processing(Saved, frozen=True):
    text: TextProcessing = TextProcessing()
    common: TextProcessing = TextProcessing()
    # No text passes through these.
    audio: Any = None
    image: Any = None
    video: Any = None
    chat_template: Any = None

    @property
    def merged(self) -> TextProcessing:
        return msgspec.structs.replace(self.text, **msgspec.to_builtins(self.common))


class EncoderSettings(Saved, frozen=True):
    """sentence_bert_config.json"""

    transformer_task: Literal["feature-extraction", "sequence-classification"] = (
        "feature-extraction"
    )
    modality_config: Modalities | None = None
    module_output_name: str | None = None
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    model_kwargs: ModelOptions = ModelOptions()
    config_kwargs: dict[str, Any] = {}
    processor_kwargs: TokenizerOptions = {}
    processing_kwargs: Processing | None = None
    tokenizer_name_or_path: None = None
    query_expansion: None = None
    # These change the speed, or only `encode_query` and `encode_document`.
    backend: Any = None
    unpad_inputs: Any = None
    query_length: Any = None
    document_length: Any = None

    @property
    def handover(self) -> tuple[Output, str]:
        """Which of the model's outputs goes to the next module, and under what name."""
        if self.modality_config:
            return self.modality_config.text.method_output_name, self.module_output_name or ""
        if self.transformer_task == "sequence-classification":
            return "logits", SCORES
        return "last_hidden_state", TOKENS

    @property
    def text(self) -> TextProcessing:
        return (self.processing_kwargs or Processing()).merged


class PoolingSettings(Saved, frozen=True):
    embedding_dimension: int = 0
    word_embedding_dimension: int = 0
    include_prompt: bool = True
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], Meta(min_length=1)] | None = None
    # The older way to say the same, in the order in which their vectors are joined.
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> list[PoolingMode]:
        flags: dict[PoolingMode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        named = self.pooling_mode or [mode for mode, is_set in flags.items() if is_set] or "mean"
        return [named] if isinstance(named, str) else named


class DenseSettings(Saved, frozen=True):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = SENTENCE
    module_output_name: str | None = None


class NormalizeSettings(Saved, frozen=True):
    module_input_name: str = SENTENCE
    module_output_name: str | None = None


class LayerNormSettings(Saved, frozen=True):
    dimension: Count


class DropoutSettings(Saved, frozen=True):
    dropout: float = 0.0


StageSettings = (
    PoolingSettings | DenseSettings | NormalizeSettings | LayerNormSettings | DropoutSettings
)

T = TypeVar("T")


def parse(repository: Repository, path: str, content: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise repository.unsupported(path, str(error)) from None
