"""The two things that are compared: the caller's module, and the graph that was made from it."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export.graph_signature import ConstantArgument, InputKind

from graphmill.convert.modules.examples import Arguments, mapped, tensors, varied
from graphmill.convert.modules.interpreter import Interpreter, Observer
from graphmill.convert.modules.snapshots import ModuleSnapshot
from graphmill.convert.programs import read_program
from graphmill.convert.torch_internals import tree_leaves
from graphmill.convert.translation import Converted, translate
from graphmill_models.graph.expressions import evaluate
from graphmill_models.graph.signatures import Signature
from graphmill_models.tensors import TensorSpec

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}

_FEW_ROWS = (2, 3, 4)


class Original:
    """The caller's module. Whatever is done to it inside `borrowed` is undone afterwards."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.snapshot = module, ModuleSnapshot(module)
        self.name = type(module).__name__
        self._inference_only = any(map(Tensor.is_inference, module.parameters()))
        self._caching: list[Any] = []

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        # That path of nn.Transformer is never exported, and gives other values for padding.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            torch.backends.mha.set_fastpath_enabled(False)
            for config in self._caching:
                config.use_cache = False
            with torch.inference_mode(self._inference_only), torch.enable_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
            self.snapshot.restore()

    def __call__(self, arguments: Arguments, seed: int) -> list[Tensor]:
        """Its outputs, as a graph would give them."""
        self.seed(seed)
        leaves = tree_leaves(self._forward(arguments))
        return [
            leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, dtype=_NUMBERS[type(leaf)])
            for leaf in leaves
            if isinstance(leaf, Tensor) or type(leaf) in _NUMBERS
        ]

    def seed(self, seed: int) -> None:
        for generator in self.snapshot.torch_generators:
            generator.manual_seed(seed)

    def attribute(self, path: str) -> Any:
        """What it holds under a variable's name, if anything."""
        found: Any = self.module
        for name in path.split("."):
            found = getattr(found, name, None)
        return found

    def rehearse(self, arguments: Arguments) -> set[str]:
        """Runs it, and gives the plain tensor attributes that this changed.

        If it returns a Hugging Face cache, which cannot be exported, that is off from now on.
        """
        plain = {
            f"{path}.{name}".removeprefix("."): value
            for path, layer in self.module.named_modules()
            for name, value in vars(layer).items()
            if type(value) is Tensor
        }
        with self.borrowed(), suppress(Exception):
            leaves = tree_leaves(self._forward(arguments))
            if any(type(leaf).__name__.endswith("Cache") for leaf in leaves):
                configs = (vars(layer).get("config") for layer in self.module.modules())
                self._caching = [config for config in configs if getattr(config, "use_cache", 0)]
            if plain:
                self._forward(varied(arguments, 0))  # An example of zeros may leave a sum as it is.
            return {
                name
                for name, old in plain.items()
                if isinstance(new := self.attribute(name), Tensor)
                and (new.shape, new.dtype) == (old.shape, old.dtype)
                and self.snapshot.written(new)
                and (new is old or not torch.equal(new, old))
            }
        return set()

    def takes(self, arguments: Arguments) -> bool:
        with self.borrowed(), suppress(Exception):
            self._forward(arguments)
            return True
        return False

    def make_buffers(self, paths: Collection[str]) -> None:
        for path in paths:
            owner, _, name = path.rpartition(".")
            layer = self.module.get_submodule(owner)
            layer.register_buffer(name, vars(layer).pop(name), persistent=False)

    def _forward(self, arguments: Arguments) -> Any:
        args, kwargs = mapped(torch.clone, arguments)
        with warnings.catch_warnings(action="ignore"):
            return self.module(*args, **kwargs)


class Candidate:
    """One export of the module, converted, with the arguments that it was traced on."""

    def __init__(
        self, original: Original, program: torch.export.ExportedProgram, arguments: Arguments
    ) -> None:
        self.original, self.arguments = original, arguments
        self.converted = translate(read_program(program))
        self._held = {**program.state_dict, **program.constants}
        given = [
            s.arg for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT
        ]
        self._is_input = [not isinstance(argument, ConstantArgument) for argument in given]
        places = chain(tensors(arguments), tensors(self._held))
        self._device = next((t.device for t in places if not t.is_cpu), torch.device("cpu"))

    @property
    def signature(self) -> Signature:
        return self.converted.graph.signature

    def restrict(self, signature: Signature) -> None:
        graph = replace(self.converted.graph, signature=signature)
        self.converted = Converted(graph, self.converted.weights, self.converted.warnings)

    def variables(self) -> dict[str, Tensor]:
        """Parameters share the module's memory, so the graph too runs only inside `borrowed`."""
        found = {}
        for variable in self.converted.graph.variables:
            if (held := self._held.get(variable.name)) is None:  # A literal, named for its value.
                data = bytearray(self.converted.weights[variable.name]())
                flat = torch.tensor(data, dtype=torch.uint8, device=self._device)
                held = flat.view(getattr(torch, variable.dtype)).view(variable.shape)
            held = held.detach().to(self._device)
            found[variable.name] = held if variable.kind == "parameter" else held.clone()
        return found

    def runner(
        self, variables: Mapping[str, Tensor], observer: Observer | None = None
    ) -> Callable[[Arguments, int], list[Tensor]]:
        """A function that is called as the original is."""
        interpreter, body = Interpreter(self._device, observer), self.converted.graph.body

        def run(arguments: Arguments, seed: int) -> list[Tensor]:
            self.original.seed(seed)
            inputs = [tensor.clone() for tensor in self._inputs(arguments)]
            with warnings.catch_warnings(action="ignore"):
                return interpreter.run(body, [*variables.values(), *inputs])

        return run

    def accepts(self, arguments: Arguments) -> bool:
        given = zip(self.signature.inputs, self._inputs(arguments), strict=True)
        return self.signature.accepts(
            {p.name: TensorSpec(tuple(t.shape), p.dtype) for p, t in given}
        )

    def row_sizes(self) -> list[str]:
        """The dynamic sizes that lead an input, and follow from no other."""
        leading = {size for port in self.signature.inputs for size in port.shape[:1]}
        return [
            name for name, s in self.signature.sizes.items() if name in leading and not s.formula
        ]

    def cut(self, wanted: Mapping[str, int]) -> Arguments | None:
        """The traced arguments with some sizes made smaller, if the graph takes that."""
        declared = self.signature.sizes
        sizes = {name: min(s.example, wanted.get(name, s.example)) for name, s in declared.items()}
        for name, size in declared.items():
            if size.formula is not None:
                sizes[name] = int(evaluate(size.formula, sizes) or 0)
        ports = zip(self.signature.inputs, self._inputs(self.arguments), strict=True)
        ends = {id(x): [sizes.get(str(n)) for n in port.shape] for port, x in ports if x.dim()}

        def shorten(tensor: Tensor) -> Tensor:
            return tensor[tuple(map(slice, ends.get(id(tensor), ())))].contiguous()

        arguments = mapped(shorten, self.arguments)
        return arguments if self.accepts(arguments) else None

    def few_rows(self) -> dict[str, int]:
        """Sizes for `cut` that keep trials cheap, however large the example."""
        options = (dict.fromkeys(self.row_sizes(), rows) for rows in _FEW_ROWS)
        return next(filter(self.cut, options), {})

    def _inputs(self, arguments: Arguments) -> list[Tensor]:
        leaves = zip(tree_leaves(arguments), self._is_input, strict=True)
        return [torch.as_tensor(leaf) for leaf, is_input in leaves if is_input]
