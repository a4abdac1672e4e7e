"""Each image encoder that is accepted, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from graphmill.hf.tasks import IMAGE_VECTORS
from graphmill_models.errors import InvalidInput
from tests.client.hf.answers import serve
from tests.client.hf.tiny import save_image_encoder

QUICK = "Dinov2Model"
OTHERS = [pytest.param(kind, marks=pytest.mark.slow) for kind in IMAGE_VECTORS if kind != QUICK]


@pytest.mark.parametrize("kind", [QUICK, *OTHERS])
def test_embedding_is_the_models_own_vector(tmp_path, kind):
    folder = save_image_encoder(tmp_path, kind)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 51, 3), np.uint8))
    inputs = transformers.BitImageProcessorPil.from_pretrained(folder)(picture, return_tensors="pt")
    with torch.no_grad():
        outputs = getattr(transformers, kind).from_pretrained(folder)(**inputs)
    expected = (outputs.image_embeds if "CLIP" in kind else outputs.pooler_output).flatten()
    embed = serve(folder)
    np.testing.assert_allclose(embed(picture)["embedding"], expected, atol=1e-4)
    cut = embed(picture, dimensions=5, normalize=True)["embedding"]
    np.testing.assert_allclose(cut, expected[:5] / expected[:5].norm(), atol=1e-4)
    with pytest.raises(InvalidInput, match=f"at most the model's {len(expected)}"):
        embed(picture, dimensions=999)
