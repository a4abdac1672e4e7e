"""Recomputed layers keep nothing for the backward pass, however they were asked for."""

import msgspec
import pytest
import torch
import transformers

from graphmill.convert import convert
from graphmill_models.graph import precision
from graphmill_worker.data.tensors import from_bytes
from graphmill_worker.graphs.modules import build_module
from graphmill_worker.graphs.recomputation import marked, recomputing

TOKENS = torch.arange(64).view(2, 32) % 9
INPUTS = {"input_ids": TOKENS, "labels": torch.tensor([0, 1])}


def converted(checkpointing):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=3, **sizes)
    model = transformers.BertForSequenceClassification(config).train()
    if checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return convert(model, example=INPUTS)


def kept_bytes_and_gradients(model, graph):
    weights = [
        from_bytes(model.weights[v.name](), v.dtype, v.shape)
        .clone()
        .requires_grad_(v.requires_grad)
        for v in graph.variables
    ]
    module, kept = recomputing(build_module(graph, torch.device("cpu")), ()), {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss, *_ = module(*weights, *INPUTS.values())
    loss.backward()
    size = sum(n for at, n in kept.items() if at not in {weight.data_ptr() for weight in weights})
    return size, [weight.grad for weight in weights]


@pytest.mark.slow
def test_transformers_flag_and_the_option_save_memory_and_change_no_gradient():
    plain, flagged = converted(False), converted(True)
    usual, gradients = kept_bytes_and_gradients(plain, plain.graph)
    for model, graph in ((flagged, flagged.graph), (plain, marked(plain.graph, ["*.layer.*"]))):
        size, found = kept_bytes_and_gradients(model, graph)
        assert size < usual / 5
        torch.testing.assert_close(found, gradients, rtol=0, atol=0)
    # So a model that version 0.1 stored is known for the same one.
    unmarked = msgspec.structs.replace(flagged.graph, body=precision.unmarked(flagged.graph.body))
    assert unmarked == plain.graph
