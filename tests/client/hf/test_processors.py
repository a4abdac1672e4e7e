"""Image settings give the very pixels that transformers gives, or there are none."""

import numpy as np
import pytest
import transformers
from PIL import Image

from graphmill.hf.processors import settings_of
from graphmill_models.codecs.images import pixel_values


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(name, {}) for name in ("ViT", "DeiT", "Beit", "Bit", "CLIP", "Siglip", "ConvNext")],
        ("MobileNetV1", {}),
        ("MobileNetV2", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ViT", {"size": {"height": 20, "width": 31}, "do_normalize": False, "resample": 1}),
        ("Bit", {"size": {"shortest_edge": 21}, "crop_size": {"height": 10, "width": 15}}),
    ],
)
def test_settings_give_the_processors_pixels_exactly(family, options):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    settings, random = settings_of(processor), np.random.default_rng(1)
    for size in ((1, 3), (333, 250), (224, 225)):
        picture = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        expected = processor(images=picture, return_tensors="np")["pixel_values"]
        np.testing.assert_array_equal(pixel_values(picture, settings), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("MobileViT", {}),
        ("ViT", {"do_resize": False}),
        ("Bit", {"size": {"shortest_edge": 20, "longest_edge": 25}}),
        ("ViT", {"do_pad": True, "pad_size": {"height": 300, "width": 300}}),
    ],
)
def test_processor_that_does_more_has_no_settings(family, options):
    assert settings_of(getattr(transformers, f"{family}ImageProcessorPil")(**options)) is None
