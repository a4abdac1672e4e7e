"""Which task a model was trained for, told from its settings before any weights are fetched."""

from typing import Any, get_args

from graphmill.hf.modules import MODEL_FILE, Chain, read_chain
from graphmill.hf.repositories import Repository
from graphmill_models.errors import InvalidGraph
from graphmill_models.items.recipes import Activation, Task

_OTHER_TASKS = {
    "ForConditionalGeneration": "generation, with an encoder that is not T5's or Whisper's",
    "MarianMTModel": "translation",
    "VisionEncoderDecoderModel": "image-to-text",
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "fill-mask",
    "ForMultipleChoice": "multiple choice",
    "ForObjectDetection": "object detection",
    "Segmentation": "image segmentation",
    "ForDepthEstimation": "depth estimation",
    "ForCTC": "speech recognition without a decoder",
    "ForAudioClassification": "audio classification",
    "CLIPModel": "zero-shot image classification",
    "Model": "feature extraction, with no pooling of its own",
}
_T5 = ("T5ForConditionalGeneration", "T5WithLMHeadModel", "MT5ForConditionalGeneration")
ENCODER_DECODERS = ("bart", "mbart", "mvp", "t5", "mt5")
"""The classifiers of that kind whose head reads the decoder's state at the last end token."""
IMAGE_VECTORS = {
    **dict.fromkeys(
        (
            *("Dinov2Model", "Dinov2WithRegistersModel", "DINOv3ViTModel", "SiglipVisionModel"),
            *("ResNetModel", "RegNetModel", "ConvNextModel", "ConvNextV2Model", "SwinModel"),
        ),
        "pooler_output",
    ),
    "CLIPVisionModelWithProjection": "image_embeds",
}
"""The encoders that were trained to give one vector an image, and the output that holds it.

ViTModel is not one. Its pooler is often untrained, and some read its first token, some the mean.
"""
_MAY_NAME_CODE = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def find_task(repository: Repository) -> tuple[Task, Chain | None]:
    """The task, and what sentence-transformers saved for it."""
    config = repository.json("config.json")
    check_plain(repository)
    architecture = (config.get("architectures") or ["an unnamed architecture"])[0]
    chain = read_chain(repository)
    if chain and not chain.is_cross_encoder:
        return "sentence-embedding", chain
    if chain and chain.score_count:
        return "reranking" if chain.score_count == 1 else "text-classification", chain
    if architecture.endswith("ForSequenceClassification"):
        if config.get("is_encoder_decoder") and config.get("model_type") not in ENCODER_DECODERS:
            raise InvalidGraph(
                f"hf:{repository.name} is an encoder-decoder classifier ({architecture}); "
                f"expected an encoder, a decoder, or one of {', '.join(ENCODER_DECODERS)}"
            )
        return "reranking" if _scores_pairs(config, chain) else "text-classification", chain
    if architecture.endswith("ForTokenClassification") and not chain:
        return "token-classification", None
    if "ForImageClassification" in architecture and not chain:
        return "image-classification", None
    if architecture.endswith("ForQuestionAnswering") and not chain:
        return "question-answering", None
    if architecture.endswith(("ForCausalLM", "LMHeadModel")) or architecture in _T5:
        return "text-generation", None
    if architecture == "WhisperForConditionalGeneration":
        return "speech-recognition", None
    if architecture in IMAGE_VECTORS and not chain:
        return "image-embedding", None
    if architecture.endswith("Model") and "image_size" in config:
        raise InvalidGraph(
            f"hf:{repository.name} ({architecture}) does not say which of its outputs is an "
            f"image's embedding; expected {', '.join(IMAGE_VECTORS)}. For this one, choose the "
            "output in a module of your own, and export it with torch.export"
        )
    tasks = (task for ending, task in _OTHER_TASKS.items() if architecture.endswith(ending))
    task = next(tasks, "another task")
    raise InvalidGraph(
        f"hf:{repository.name} is a model for {task} ({architecture}); expected one for "
        f"{', '.join(get_args(Task))}. For this one, export it with torch.export"
    )


def check_plain(repository: Repository) -> None:
    """transformers applies its own files' settings when it loads them. These are the exceptions."""
    config = repository.json("config.json")
    if "pretrained_cfg" in config:
        raise InvalidGraph(
            f"hf:{repository.name} is a timm model; expected a transformers one. "
            "Export it with torch.export, and add the .pt2"
        )
    for path in _MAY_NAME_CODE:
        settings = repository.json(path)
        if key := next((key for key in ("auto_map", "custom_pipelines") if settings.get(key)), ""):
            raise InvalidGraph(
                f"hf:{repository.name} comes with Python code of its own (`{key}` in {path}), "
                "which Graphmill never runs. If you trust it, export the model with torch.export, "
                "and add the .pt2"
            )
    if config.get("quantization_config"):
        raise repository.unsupported("config.json", "`quantization_config` needs other kernels")
    if repository.is_adapter:
        raise InvalidGraph(
            f"hf:{repository.name} has a peft adapter (adapter_config.json), where a whole model "
            "is needed. Merge it with merge_and_unload(), and save that to another folder"
        )


def _scores_pairs(config: dict[str, Any], chain: Chain | None) -> bool:
    """A reranker has one output. A one-output classifier differs by naming its problem type."""
    one_output = len(config.get("id2label", ())) == 1 or config.get("num_labels") == 1
    marked = "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    return one_output and (bool(chain) or marked or not config.get("problem_type"))


def saved_activation(config: Any, chain: Chain) -> tuple[str, str | None]:
    """The file that names a cross-encoder's activation, and that name. It has had three places."""
    if chain.model.activation_fn:
        return MODEL_FILE, chain.model.activation_fn
    older = getattr(config, "sbert_ce_default_activation_function", None)
    return "config.json", getattr(config, "sentence_transformers", {}).get("activation_fn", older)


def usual_activation(config: Any, task: Task, labels: int) -> Activation:
    """What the model's own library applies to its logits, unless the model names something else."""
    if task == "reranking":
        return "sigmoid"
    if task == "token-classification":
        return "softmax"
    if config.problem_type == "regression":
        return "identity"
    multiple = config.problem_type == "multi_label_classification"
    return "sigmoid" if multiple or labels == 1 else "softmax"
