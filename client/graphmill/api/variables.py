"""A session's variables and checkpoints: commands that take their turn among its jobs."""

import os
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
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


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A result's array of one number will do."""
    try:
        return {name: float(value) for name, value in dict(metrics).items()}
    except (TypeError, ValueError):
        raise InvalidInput(f"metrics map names to numbers; got {metrics!r:.80}") from None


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
        if isinstance(source, str) and await self._names_checkpoint(source):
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
        names: str | Sequence[str] | Mapping[str, str] | None = None,
        graph: str | None = None,
        *,
        checkpoint: CheckpointInfo | str | None = None,
        wait: bool = True,
    ) -> Any:
        """Writes a safetensors file that a strict `load_state_dict` accepts, and gives its path.

        `names` are globs, or a mapping from each name in the file to a variable's. `graph`
        selects that graph's variables, under its own names. With
        `wait=False` the values are those of now, and the job's `result()` writes the file. With
        `checkpoint` they are its values, and nothing that is queued is waited for.
        """
        from graphmill.files.writers import check_writable

        check_writable(file := Path(path).expanduser().absolute())

        renamed = names if isinstance(names, Mapping) else None

        async def write(outputs: Tensors) -> Path:
            if renamed is not None:
                if missing := set(renamed.values()) - outputs.keys():
                    raise NotFound(f"there is no variable named {min(missing)!r} to save")
                outputs = {name: outputs[variable] for name, variable in renamed.items()}
            return await self._link.offload(partial(weights.write_file, self._link, file, outputs))

        command = checked(
            api.ExportVariables,
            names=None if renamed else listed(names),
            graph=getattr(graph, "name", graph),
        )
        if checkpoint is None:
            return await self._command(command, wait, write)
        if not wait:
            raise InvalidInput("a checkpoint is saved to a file at once, so leave out wait=False")
        chosen, saved = api.ChooseVariables(command.names, command.graph), self._own(checkpoint)
        found = await self._link.call(
            api.EXPORT_CHECKPOINT, chosen, session=self.name, checkpoint=saved
        )
        return await write(found.values)

    async def checkpoint(
        self,
        name: str | None = None,
        *,
        metrics: Mapping[str, float] | None = None,
        notes: str = "",
        wait: bool = True,
    ) -> Any:
        """Saves all variables and optimiser state until `delete_checkpoint`. Gives its record.

        That has the `step`, and the `metrics` and `notes` that are given here.
        """
        if name is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"

        async def record(outputs: Tensors) -> CheckpointInfo:
            for checkpoint in await self.checkpoints():
                if checkpoint.name == name:
                    return checkpoint
            raise NotFound(f"checkpoint {name!r} of session {self.name!r} has since been deleted")

        name, numbers = check_name("checkpoint", name), _numbers(metrics or {})
        command = checked(api.Checkpoint, name=name, metrics=numbers, notes=notes)
        return await self._command(command, wait, record)

    async def keep_best(
        self,
        jobs: Iterable[Any],
        *,
        highest: str | None = None,
        lowest: str | None = None,
        patience: int | None = None,
        name: str = "best",
        notes: str = "",
        key: str | None = None,
        wait: bool = True,
    ) -> Any:
        """Averages these jobs' outputs, and keeps the checkpoint `name` if they are the best yet.

        `highest` or `lowest` names the output that decides. With both, `lowest` breaks ties. After
        `patience` evaluations in a row that are no better, training stops. Gives the evaluation.
        """
        ids = [getattr(job, "id", job) for job in listed(jobs)]
        goals = {"highest": highest, "lowest": lowest, "patience": patience}
        name = check_name("checkpoint", name)
        command = checked(api.KeepBest, name=name, jobs=ids, notes=notes, **goals)

        async def record(outputs: Tensors) -> api.Evaluation:
            return next(found for found in await self.evaluations() if found.job == job.id)

        job = await self._command(command, False, record, key)
        return await job.result() if wait else job

    async def evaluations(self) -> list[api.Evaluation]:
        """What each `keep_best` found, oldest first: its `step` and `metrics`, and if `best`."""
        request, found = api.ReadEvaluations(), []
        while True:
            page = await self._link.call(api.EVALUATIONS, request, session=self.name)
            found += page.evaluations
            if page.next is None:
                return found
            request.after = page.next

    async def checkpoints(self) -> list[CheckpointInfo]:
        """Named and automatic ones, oldest first."""
        return (await self._link.call(api.LIST_CHECKPOINTS, Empty(), session=self.name)).checkpoints

    async def restore(self, checkpoint: CheckpointInfo | str, *, wait: bool = True) -> Any:
        """Puts variables and optimiser state back as they were. Graphs stay as they are."""
        return await self._command(api.Restore(self._own(checkpoint)), wait)

    async def delete_checkpoint(self, name: CheckpointInfo | str, *, wait: bool = True) -> Any:
        """Forgets a checkpoint, and frees what nothing else holds."""
        return await self._command(api.DeleteCheckpoint(self._own(name)), wait)

    async def _names_checkpoint(self, source: str) -> bool:
        """`loss-0.31` does, and `model.pt` only if there is one of that name."""
        if (path := Path(source)).is_file():
            return False
        looks_like_file = path.suffix[1:2].isalpha()
        return not looks_like_file or any(c.name == source for c in await self.checkpoints())

    def _own(self, checkpoint: CheckpointInfo | str) -> str:
        if not isinstance(checkpoint, CheckpointInfo):
            return check_name("checkpoint", checkpoint)
        if checkpoint.session != self.name:
            raise InvalidInput(
                f"expected a checkpoint of session {self.name!r}; got one of "
                f"{checkpoint.session!r}. load_variables takes any session's"
            )
        return checkpoint.name

    async def _command(
        self, command: api.Command, wait: bool, decode: Decoder = _nothing, key: str | None = None
    ) -> Any:
        request = api.SubmitCommand(command, key or fresh_key())
        accepted = await self._link.call(api.COMMAND, request, session=self.name)
        job = accepted_job(self._link, accepted, decode)
        return await job.result() if wait else job
