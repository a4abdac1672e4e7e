"""Tiny, randomly initialised models, saved as folders the way that users save theirs."""

import string

import torch
import transformers

WORDS = ["good", "bad", "film", "paris", "the", "was", "in"]
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "."),
    *WORDS,
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
MAX_LENGTH = 24
TEXTS = ["good", "The film was bad, in Paris.", "a ☃ was in zurich", "film " * 40]


def save_bert(folder, kind="BertForSequenceClassification", labels=("no", "so-so", "yes"), **extra):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=MAX_LENGTH,
        initializer_range=0.5,
        id2label=dict(enumerate(labels)),
        **extra,
    )
    getattr(transformers, kind)(config).save_pretrained(folder)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary, model_max_length=MAX_LENGTH).save_pretrained(folder)
    return str(folder)


def save_vit(folder):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        image_size=16,
        patch_size=8,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
        id2label=dict(enumerate(["cat", "dog", "fox"])),
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def save_image_encoder(folder, kind="Dinov2Model"):
    torch.manual_seed(0)
    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    if kind.startswith("Dinov2"):
        sizes["image_size"] = 32  # Like the real one, it then interpolates its positions.
    elif kind.startswith("Swin"):
        sizes = {
            "image_size": 16,
            "embed_dim": 8,
            "depths": [1],
            "num_heads": [2],
            "window_size": 2,
        }
    elif kind.startswith(("ResNet", "RegNet", "ConvNext")):
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
    model = getattr(transformers, kind)
    model(model.config_class(**sizes)).save_pretrained(folder)
    crop = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessorPil(**crop).save_pretrained(folder)
    return str(folder)
