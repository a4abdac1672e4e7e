"""A session's variables and checkpoints: commands that take their turn among its jobs."""

import os
import secrets
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from graphmill.api.jobs import Decoder, accepted_job
from graphmill.requests import weights
from graphmill.requests.arguments import checked, fresh_key, listed
from graphmill.transport.blobs import fetch
from graphmill.transport.links import Link
from graphmill_models.api import variables as api
from graphmill_models.api.basics import Empty
from graphmill_models.api.variables import CheckpointInfo, VariableInfo
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.ids import check_name
from graphmill_models.tensors import Tensors


async def _nothing(outputs: Tensors) -> None:
    return None


class VariableCommands:
    """The half of a session that deals with its state.

    A command waits for the writes submitted before it, and gives its value. With `wait=False` it is
    only queued, and gives a job whose `result()` is that value.
    """

    _link: Link
    name: str

    async def variables(self) -> dict[str, VariableInfo]:
        """Each one's `shape`, `dtype`, `layout`, `resident_dtype`, `changes` and `version`."""
        return (await self._link.call(api.LIST_VARIABLES, Empty(), session=self.name)).variables

    async def get_variable(self, name: str, *, wait: bool = True) -> Any:
        """A variable's exact value, after every write submitted so far."""

        async def value(outputs: Tensors) -> Array:
            return (await fetch(self._link, outputs))["output"]

        return await self._command(checked(api.Get, name=name), wait, value)

    async def set_variable(self, name: str, value: Any, *, wait: bool = True) -> Any:
        """Writes one variable. Jobs submitted later see it, and earlier ones do not."""
        return await self.load_variables({name: value}, wait=wait)

    async def load_variables(
        self,
        source: Mapping[str, Any] | CheckpointInfo | str | os.PathLike[str],
        *,
        wait: bool = True,
    ) -> Any:
        """Writes many variables as one: every job sees all of the old values or all of the new.

        `source` is a mapping such as a state dict, a safetensors file, any session's checkpoint, or
        the name of one of this session's.
        """
        if isinstance(source, CheckpointInfo):
            return await self._command(api.Load(source.session, source.name), wait)
        if isinstance(source, str) and not (Path(source).suffix or Path(source).is_file()):
            return await self._command(api.Load(self.name, self._own(source)), wait)
        if isinstance(source, str | os.PathLike):
            values = weights.read_file(source)
        elif isinstance(source, Mapping):
            values = {name: partial(source.__getitem__, name) for name in source}
        else:
            raise InvalidInput(
                "variables load from a mapping, a safetensors file or a checkpoint; "
                f"got a {type(source).__name__}"
            )
        tensors = await weights.upload_values(self._link, values, await self.variables())
        return await self._command(api.Assign(tensors), wait)

    async def save_variables(
        self,
        path: str | os.PathLike[str],
        names: str | Sequence[str] | None = None,
        graph: str | None = None,
        *,
        wait: bool = True,
    ) -> Any:
        """Writes a safetensors file that a strict `load_state_dict` accepts, and gives its path.

        `names` are globs. `graph` selects that graph's variables, under its own names. With
        `wait=False` the values are those of now, and the job's `result()` writes the file.
        """
        from graphmill.files.writers import check_writable

        check_writable(file := Path(path).expanduser().absolute())

        async def write(outputs: Tensors) -> Path:
            return await self._link.offload(partial(weights.write_file, self._link, file, outputs))

        command = checked(
            api.ExportVariables, names=listed(names), graph=getattr(graph, "name", graph)
        )
        return await self._command(command, wait, write)

    async def checkpoint(self, name: str | None = None, *, wait: bool = True) -> Any:
        """Saves all variables and optimiser state until `delete_checkpoint`. Gives its record."""
        if name is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"

        async def record(outputs: Tensors) -> CheckpointInfo:
            for checkpoint in await self.checkpoints():
                if checkpoint.name == name:
                    return checkpoint
            raise NotFound(f"checkpoint {name!r} of session {self.name!r} has since been deleted")

        return await self._command(api.Checkpoint(check_name("checkpoint", name)), wait, record)

    async def checkpoints(self) -> list[CheckpointInfo]:
        """Named and automatic ones, oldest first."""
        return (await self._link.call(api.LIST_CHECKPOINTS, Empty(), session=self.name)).checkpoints

    async def restore(self, checkpoint: CheckpointInfo | str, *, wait: bool = True) -> Any:
        """Puts variables and optimiser state back as they were. Graphs stay as they are."""
        return await self._command(api.Restore(self._own(checkpoint)), wait)

    async def delete_checkpoint(self, name: CheckpointInfo | str, *, wait: bool = True) -> Any:
        """Forgets a checkpoint, and frees what nothing else holds."""
        return await self._command(api.DeleteCheckpoint(self._own(name)), wait)

    def _own(self, checkpoint: CheckpointInfo | str) -> str:
        if not isinstance(checkpoint, CheckpointInfo):
            return check_name("checkpoint", checkpoint)
        if checkpoint.session != self.name:
            raise InvalidInput(
                f"expected a checkpoint of session {self.name!r}; got one of "
                f"{checkpoint.session!r}. load_variables takes any session's"
            )
        return checkpoint.name

    async def _command(self, command: api.Command, wait: bool, decode: Decoder = _nothing) -> Any:
        request = api.SubmitCommand(command, fresh_key())
        accepted = await self._link.call(api.COMMAND, request, session=self.name)
        job = accepted_job(self._link, accepted, decode)
        return await job.result() if wait else job
