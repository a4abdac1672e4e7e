"""What an `hf:` model answers, from the graph that would be uploaded, with no server."""

import pytest
import torch

from graphmill import hf
from tests.exported import Built


def answers(folder, items):
    """Runs the items as one batch, padded as the graph's options say, and decodes each row."""
    model = hf.load(f"hf:{folder}")
    codec, built = hf.open_codec(model.codec), Built(model.converted)
    signature = built.graph.signature
    signature.check_batchable()
    encoded = [codec.encode(item) for item in items]
    inputs = [
        torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(inputs[port.name][0]) for inputs in encoded],
            batch_first=True,
            padding_value=model.options.get("pad", {}).get(port.name, 0),
        )
        for port in signature.inputs
    ]
    outputs = dict(zip((port.name for port in signature.outputs), built(*inputs), strict=True))
    return [
        codec.decode({name: value[row, None].numpy() for name, value in outputs.items()}, item)
        for row, item in enumerate(items)
    ]


def serve(folder):
    """A function from a raw item and its params to its columns, as on a worker."""
    model = hf.load(f"hf:{folder}")
    codec, built = hf.open_codec(model.codec), Built(model.converted)
    signature = built.graph.signature
    signature.check_batchable()

    def run(inputs):
        outputs = built(*(torch.from_numpy(inputs[port.name]) for port in signature.inputs))
        return {port.name: x.numpy() for port, x in zip(signature.outputs, outputs, strict=True)}

    def answer(item, **params):
        return codec.cells(run(codec.prepare(item, params).inputs), item, params)

    answer.codec, answer.run = codec, run
    return answer


def close(records):
    return [{**record, "score": pytest.approx(record["score"], abs=1e-4)} for record in records]


def listed(answer):
    """What the zero-shot pipeline gave, as the column `labels`."""
    pairs = zip(answer["labels"], answer["scores"], strict=True)
    return close([{"label": label, "score": score} for label, score in pairs])
