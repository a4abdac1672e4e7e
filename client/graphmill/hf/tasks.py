"""Which task a model was trained for, told from its settings before any weights are fetched."""

from typing import Any, get_args

from graphmill.hf.recipes import Activation, Task
from graphmill.hf.repositories import Repository
from graphmill_models.errors import InvalidGraph

_OTHER_TASKS = {
    "ForCausalLM": "text generation",
    "LMHeadModel": "text generation",
    "WhisperForConditionalGeneration": "speech recognition",
    "ForConditionalGeneration": "text generation",
    "MarianMTModel": "translation",
    "VisionEncoderDecoderModel": "image-to-text",
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "fill-mask",
    "ForQuestionAnswering": "question answering",
    "ForMultipleChoice": "multiple choice",
    "ForObjectDetection": "object detection",
    "Segmentation": "image segmentation",
    "ForDepthEstimation": "depth estimation",
    "ForCTC": "speech recognition",
    "ForAudioClassification": "audio classification",
    "CLIPModel": "zero-shot image classification",
    "Model": "feature extraction, with no pooling of its own",
}


def find_task(repository: Repository) -> Task:
    config = repository.json("config.json")
    if "pretrained_cfg" in config:
        raise InvalidGraph(
            f"hf:{repository.name} is a timm model; expected a transformers one. "
            "Export it with torch.export, and add the .pt2"
        )
    if "auto_map" in config:
        raise InvalidGraph(
            f"hf:{repository.name} comes with Python code of its own, which Graphmill never runs. "
            "If you trust it, export the model with torch.export, and add the .pt2"
        )
    architecture = (config.get("architectures") or ["an unnamed architecture"])[0]
    if architecture.endswith("ForSequenceClassification"):
        if config.get("is_encoder_decoder"):
            # It picks out its end tokens by value, which exports for one batch size alone.
            raise InvalidGraph(
                f"hf:{repository.name} is an encoder-decoder classifier ({architecture}), "
                "which does not export for every batch size; expected an encoder or a decoder"
            )
        return "reranking" if _scores_pairs(config) else "text-classification"
    if architecture.endswith("ForTokenClassification"):
        return "token-classification"
    if "ForImageClassification" in architecture:
        return "image-classification"
    if any(module["type"].endswith(".Pooling") for module in repository.json("modules.json")):
        return "sentence-embedding"
    tasks = (task for ending, task in _OTHER_TASKS.items() if architecture.endswith(ending))
    task = next(tasks, "another task")
    advice = "use an LLM server" if task == "text generation" else "export it with torch.export"
    raise InvalidGraph(
        f"hf:{repository.name} is a model for {task} ({architecture}); expected one for "
        f"{', '.join(get_args(Task))}. For this one, {advice}"
    )


def _scores_pairs(config: dict[str, Any]) -> bool:
    """A reranker has one output. A one-output classifier differs by naming its problem type."""
    one_output = len(config.get("id2label", ())) == 1 or config.get("num_labels") == 1
    marked = "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    return one_output and (marked or not config.get("problem_type"))


def find_activation(repository: Repository, task: Task, labels: int) -> Activation:
    """What the model's own library applies to its logits to give scores."""
    config = repository.json("config.json")
    if task == "reranking":
        name = (
            repository.json("config_sentence_transformers.json").get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )
        if not name.endswith(("Sigmoid", "Identity")):
            raise InvalidGraph(
                f"hf:{repository.name} scores with {name}; expected Sigmoid or Identity"
            )
        return "sigmoid" if name.endswith("Sigmoid") else "identity"
    if task == "token-classification":
        return "softmax"
    problem = config.get("problem_type")
    if problem == "regression":
        return "identity"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"
