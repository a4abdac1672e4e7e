"""From the models that users have to Graphmill's graphs. Only a torch object brings in torch."""

import os
import sys
from pathlib import Path
from typing import Any

from graphmill.convert.archives import read_archive
from graphmill.convert.translation import Converted, translate
from graphmill_models.errors import InvalidGraph

__all__ = ["Converted", "convert"]


def convert(
    model: object, *, example: Any = None, dynamic_shapes: Any = None, check: bool = True
) -> Converted:
    """Converts an `ExportedProgram`, the path of a `.pt2` file, or a module with an example."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        from graphmill.convert.modules import convert_module

        return convert_module(model, example, dynamic_shapes, check)
    if example is not None or dynamic_shapes is not None:
        raise InvalidGraph(
            "example and dynamic_shapes apply only to an nn.Module; got them with "
            f"a {type(model).__name__}. An export's shapes were settled when it was made"
        )
    if isinstance(model, str | os.PathLike):
        return translate(read_archive(Path(model).expanduser()))
    if torch and isinstance(model, torch.export.ExportedProgram):
        from graphmill.convert.programs import read_program

        return translate(read_program(model))
    raise InvalidGraph(
        "a model is an ExportedProgram, the path of a .pt2 file, an nn.Module with example=, or "
        f"'hf:NAME'; got a {type(model).__name__}"
    )
