"""Warnings about a graph that will run, but probably not as its user means it to."""

from collections.abc import Iterator

from graphmill_models.limits import INLINE_BYTES, size_text
from graphmill_scheduler.policy.definitions import Definition

_DROPOUT_OFF = (
    "this training graph was exported in evaluation mode, so its dropout is off for good. "
    "Call model.train() before exporting it"
)
_LEFT_IN_TRAINING = (
    "this graph has no optimizer, but was exported in training mode ({}), so an input's answer "
    "varies from job to job. For inference, call model.eval() before exporting it"
)
_ONE_SEED = (
    "with a seed on the graph or its session, every step draws the same random numbers, such as "
    "dropout's mask. Give each step its own, as in submit_many(batches, seed=range(len(batches)))"
)
_LARGE_OUTPUTS = (
    "each step keeps its outputs for a week by default, and they take {} for the example. "
    "To keep only the loss, add outputs={!r}"
)
_UNSCALED = "in fp16, small gradients round to zero. Add loss_scale=True, or use bf16"


def about(definition: Definition) -> Iterator[str]:
    upload, options, training = definition.upload, definition.options, definition.training
    if training is None:
        if upload.left_in_training:
            yield _LEFT_IN_TRAINING.format(", ".join(upload.left_in_training))
        return
    if upload.dropout_is_off:
        yield _DROPOUT_OFF
    if options.seed is not None:
        yield _ONE_SEED
    size = upload.signature.output_bytes(s.shape for s in upload.signature.example().values())
    if size > INLINE_BYTES and options.outputs is None:
        yield _LARGE_OUTPUTS.format(size_text(size), [training.loss])
    if options.precision == "fp16" and options.loss_scale is None:
        yield _UNSCALED
