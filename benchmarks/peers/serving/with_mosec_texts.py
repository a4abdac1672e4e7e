"""sentence-transformers behind Mosec. It sorts the texts that Mosec joins into batches."""

import mosec
import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.models import Array
from benchmarks.peers.serving.setups import Setup
from graphmill_worker.devices.cpu import keep_freed_pages

setup = Setup.from_environment()


class Embedder(mosec.Worker):
    resp_mime_type = "application/octet-stream"

    def __init__(self) -> None:
        super().__init__()
        if setup.device == "cpu":
            keep_freed_pages()  # As a worker does.
        self._model = SentenceTransformer(setup.model, device=setup.device)

    def deserialize(self, data: bytes) -> str:
        return data.decode()

    def forward(self, data: list[str]) -> list[Array]:
        return list(np.asarray(self._model.encode(data, batch_size=setup.rows)))

    def serialize(self, data: Array) -> bytes:
        return data.tobytes()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Embedder, max_batch_size=setup.batch, max_wait_time=setup.wait_ms)
    server.run()
