"""Turns an uploaded graph and its options into what the scheduler and workers go by."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from graphmill_models import options
from graphmill_models.api.sessions import AddGraph
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph import graphs, optimizers, packing, precision
from graphmill_models.graph.graphs import Variable, WrongGradients
from graphmill_models.graph.optimizers import Training
from graphmill_models.graph.signatures import Signature
from graphmill_models.items.recipes import Recipe, recipe_of
from graphmill_models.options import GraphOptions, SessionOptions
from graphmill_models.tensors import Digest, digest
from graphmill_scheduler.policy import globs
from graphmill_scheduler.policy.training import loss_of, plan

_FOR_TRAINING = {"loss", "trainable", "clip_norm", "accumulate", "lr", "loss_scale", "recompute"}


class Upload(Struct, frozen=True):
    """All that the scheduler needs to know of a graph, without its nodes."""

    graph: Digest
    signature: Signature
    variables: list[Variable]
    weights: dict[str, Digest]
    convolution_weights: frozenset[str]
    layers: frozenset[str]
    """The paths of its modules, and of the modules around those."""
    dropout_is_off: bool
    codec: dict[str, str]
    left_in_training: list[str] = []
    """The first few of its dropout and BatchNorm layers that are in training mode."""
    wrong_gradients: list[WrongGradients] = []
    lowered: frozenset[str] | None = None
    """The variables that a lower precision lowers. None in what version 0.1 stored."""
    files: dict[str, Digest] = {}
    packable: dict[str, packing.PackedLayout] = {}

    @property
    def recipe(self) -> Recipe | None:
        return recipe_of(self.codec)

    @property
    def generates(self) -> bool:
        return bool((recipe := self.recipe) and recipe.generation)

    def lowers(self, variable: Variable) -> bool:
        if self.lowered is None:
            return variable.kind == "parameter" and variable.dtype == "float32"
        return variable.name in self.lowered


class Definition(Struct, frozen=True):
    upload: Upload
    given: GraphOptions
    options: GraphOptions
    """With defaults filled in."""
    bindings: dict[str, str]
    training: Training | None
    memory: int
    """The least that a device must hold to run it."""

    @property
    def signature(self) -> Signature:
        """With only the outputs that its jobs keep."""
        return self.upload.signature.keeping(self.options.outputs)

    @property
    def trainable(self) -> list[str]:
        groups = self.training.groups if self.training else []
        return [self.bindings[name] for group in groups for name in group.variables]


def summarise(graph: graphs.Graph, request: AddGraph) -> Upload:
    if odd := request.weights.keys() ^ {variable.name for variable in graph.variables}:
        raise InvalidGraph(f"expected one weight a variable; they differ in {globs.sample(odd)}")
    paths = [layer.split(".") for layer in {node.layer for node in graph.body.walk()}]
    return Upload(
        request.graph,
        graph.signature,
        graph.variables,
        request.weights,
        frozenset(graphs.convolution_weights(graph)),
        frozenset(".".join(path[: end + 1]) for path in paths for end in range(len(path))),
        graphs.dropout_is_off(graph),
        request.codec,
        graphs.left_in_training(graph)[:3],
        request.wrong_gradients,
        precision.plan(graph).variables,
        request.files,
        packing.packable(graph),
    )


def corrects(upload: Upload, graph: graphs.Graph | None, stored: Upload) -> bool:
    """Whether this is the stored model again, but with other findings about it.

    The comparison with its module may have been skipped on one side. Or version 0.1 stored it,
    which fixed an LSTM's length and let some wrong sizes of 1 through, and kept no tokenizer.
    """
    if upload.weights != stored.weights:
        return False
    if upload.graph == stored.graph:
        completed = upload.recipe and stored.recipe and upload.recipe.completes(stored.recipe)
        return upload.wrong_gradients != stored.wrong_gradients or bool(completed)
    if stored.lowered is not None or upload.signature.example() != stored.signature.example():
        return False
    assert graph is not None
    body = precision.unmarked(graph.body)
    as_then = msgspec.structs.replace(graph, signature=stored.signature, body=body)
    return digest(graphs.encode(as_then)) == stored.graph


def same_codec(upload: Upload, stored: Upload) -> bool | None:
    """None if that cannot be told: what is not in a recipe may have changed, or only moved."""
    new, old = upload.recipe, stored.recipe
    if upload.codec == stored.codec or (new and old and old.completes(new)):
        return True
    return new.stamp == old.stamp if new and old and new.is_whole and old.is_whole else None


def session_name(name: str, chosen: GraphOptions) -> str:
    return (chosen.prefix or "") + name.removeprefix(chosen.strip_prefix or "")


def without(given: GraphOptions, names: Iterable[str]) -> GraphOptions:
    """The options that only an optimiser uses go with it."""
    unset = set(names)
    unset |= _FOR_TRAINING if "optimizer" in unset else set()
    return GraphOptions(**{k: v for k, v in given.given().items() if k not in unset})


def resolve(upload: Upload, given: GraphOptions, session: SessionOptions) -> GraphOptions:
    """Checks the options against the graph. A session's default that cannot apply is left out."""
    chosen = options.resolve(given, session, options.DEFAULTS)
    signature = upload.signature
    inputs = {port.name: port for port in signature.inputs}
    outputs = [port.name for port in signature.outputs]
    if upload.generates:
        return _for_generation(given, chosen)
    if given.summary is None and chosen.summary:
        kept = tuple(name for name in chosen.summary if name in outputs)
        chosen = msgspec.structs.replace(chosen, summary=kept or None)
    chosen = msgspec.structs.replace(chosen, outputs=_kept_outputs(upload, given, chosen))
    if chosen.stop_on_failure and not (chosen.optimizer or given.stop_on_failure):
        chosen = msgspec.structs.replace(chosen, stop_on_failure=None)
    if chosen.max_batch:
        try:
            signature.keeping(chosen.outputs).check_batchable()
        except InvalidGraph:
            if given.max_batch:
                raise
            chosen = msgspec.structs.replace(chosen, max_batch=None)
    if given.pad is None and chosen.pad:
        pad = {name: fill for name, fill in chosen.pad.items() if name in inputs}
        chosen = msgspec.structs.replace(chosen, pad=pad if pad and chosen.max_batch else None)

    if chosen.pad and not chosen.max_batch:
        raise InvalidGraph("pad lets jobs share a batch, so it needs max_batch too")
    for name in chosen.pad or ():
        if name not in inputs:
            raise InvalidGraph(f"pad names {name!r}; the inputs are {list(inputs)}")
        if not any(isinstance(size, str) for size in inputs[name].shape[1:]):
            raise InvalidGraph(f"pad needs a dynamic length, but input {name!r} is {inputs[name]}")
    for name in (*(chosen.summary or ()), *(given.outputs or ()), *filter(None, [given.loss])):
        if name not in outputs:
            raise InvalidGraph(f"no output is named {name!r}; the outputs are {outputs}")
    names = [variable.name for variable in upload.variables]
    if (strip := given.strip_prefix) and not any(name.startswith(strip) for name in names):
        raise InvalidGraph(f"strip_prefix {strip!r} starts none of {globs.sample(names)}")
    if chosen.optimizer is None:
        for name in given.given().keys() & _FOR_TRAINING:
            raise InvalidGraph(f"{name} is for training, so it needs an optimizer too")
    try:
        globs.select("recompute", given.recompute or (), {n: [n] for n in sorted(upload.layers)})
    except InvalidInput as error:
        raise InvalidGraph(str(error)) from None
    return chosen


def _kept_outputs(
    upload: Upload, given: GraphOptions, chosen: GraphOptions
) -> tuple[str, ...] | None:
    """Those that were asked for, and those that its optimiser and its summaries read."""
    if upload.recipe and given.outputs:
        raise InvalidGraph("an hf: graph takes no outputs=, since its answers need them all")
    names = [port.name for port in upload.signature.outputs]
    if upload.recipe or not (asked := set(chosen.outputs or ()).intersection(names)):
        return None
    asked.update(chosen.summary or ())
    if chosen.optimizer is not None:
        asked.add(loss_of(upload.signature, chosen.loss))
    return tuple(name for name in names if name in asked)


def _for_generation(given: GraphOptions, chosen: GraphOptions) -> GraphOptions:
    unusable = _FOR_TRAINING | {"optimizer", "pad", "summary", "profile", "outputs"}
    refused = given.given().keys() & unusable | (
        {"compile"} if given.compile == "always" else set()
    )
    for name in refused:
        raise InvalidGraph(
            f"a graph that generates takes no {name}={getattr(given, name)!r:.60}"
            + ". To train its weights, add a training graph to its session" * (name == "optimizer")
        )
    return msgspec.structs.replace(without(chosen, unusable), compile="never")


def define(
    name: str, upload: Upload, given: GraphOptions, chosen: GraphOptions, bindings: dict[str, str]
) -> Definition:
    training = None
    if chosen.optimizer is not None:
        loss = loss_of(upload.signature, chosen.loss)
        training = plan(name, upload.variables, bindings, loss, upload.wrong_gradients, chosen)
    halved = chosen.precision != "exact" and training is None
    sizes = {
        bindings[v.name]: v.nbytes // 2 if halved and upload.lowers(v) else v.nbytes
        for v in upload.variables
    }
    memory = sum(sizes.values())
    if training:
        memory += optimizers.footprint(training, {v.name: v.nbytes for v in upload.variables})
    return Definition(upload, given, chosen, bindings, training, memory)
