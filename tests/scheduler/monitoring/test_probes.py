import asyncio

from graphmill_models.errors import Unavailable
from graphmill_scheduler.monitoring import probes


def test_callers_share_a_check_that_hangs_and_then_learn_how_it_ended(monkeypatch):
    monkeypatch.setattr(probes, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(probes, "FRESH_SECONDS", 1e9)
    monkeypatch.setattr(probes, "STALE_SECONDS", 1e9)

    async def ask():
        async def check():
            started.append(1)
            await released.wait()
            raise Unavailable("refused")

        started, released, probe = [], asyncio.Event(), probes.Probe(check)
        while_hung = await asyncio.gather(*(probe.failure() for _ in range(5)))
        released.set()
        await asyncio.sleep(0)
        return set(while_hung), await probe.failure(), len(started)

    assert asyncio.run(ask()) == ({"it has not answered for over 0.01 s"}, "refused", 1)
