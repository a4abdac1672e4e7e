"""Prompts in, text out, through a whole fleet."""

import copy
import time

import pytest
import torch

import graphmill
from tests.cluster import wait_until
from tests.generators import CONTEXT, PROMPTS, chat, generated, original, save_generator, spelled

ENDLESS = {"max_tokens": 30_000}


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHMILL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It has a long context, and never ends by itself."""
    sizes = {"max_position_embeddings": 2**15, "generation": {"suppress_tokens": [2]}}
    return save_generator(tmp_path_factory.mktemp("talker"), **sizes)


@pytest.fixture
def graph(session, llama):
    return session.add_graph("g", f"hf:{llama}", max_batch=4)


def counter(client, name):
    return sum(worker.counters.get(name, 0) for worker in client.workers())


def test_every_way_to_submit_gives_generates_tokens(graph, llama):
    items, params = [*PROMPTS, chat("Hi")] * 3, {"max_tokens": 20}
    expected = [generated(llama, item, 20) for item in items[:5]] * 3
    jobs = graph.submit_many(items, params=params)
    for answers in (
        [graph.run(item, params=params) for item in items[:5]] * 3,
        [job.result() for job in jobs],
        graph.map(items, params=params),
        graph.submit_all(items, params=params).results(),
    ):
        assert [answer["tokens"] for answer in answers] == expected
    assert max(job.info().batch_size for job in jobs) == 4
    assert jobs[1].info().tokens == len(PROMPTS[1])


def test_a_bad_prompt_fails_alone(graph, llama):
    items = ["a", "x" * (CONTEXT + 44), {"messages": "Hi"}, "a"]
    first, long, wrong, last = graph.map(items, params={"max_tokens": 5}, errors="return")
    assert "the prompt has 300 tokens, and the model's context holds 256" in str(long)
    assert "Expected `array`" in str(wrong)
    assert first["tokens"] == last["tokens"] == generated(llama, "a", 5)
    with pytest.raises(graphmill.InvalidInput, match="unknown param 'num_beams'"):
        graph.run("a", params={"num_beams": 2})


def test_a_sample_depends_on_its_seed_alone(graph):
    params = {"max_tokens": 20, "temperature": 1.5}
    together = list(graph.map(["a"] * 6, params=params, seed=[1, 2, 3, 1, 2, 3]))
    assert (
        together[:3]
        == together[3:]
        == [graph.run("a", params=params | {"seed": n}) for n in (1, 2, 3)]
    )
    unseeded = graph.map(["a", "a"], params=params)
    assert len({answer["text"] for answer in [*together, *unseeded]}) == 5


def test_any_client_follows_from_any_place_while_it_runs_and_after(cluster, graph):
    job = graph.submit("a", params={"max_tokens": 200, "temperature": 1, "seed": 2, "logprobs": 20})
    with graphmill.connect(cluster.url) as other:
        pieces = list(other.job(job.id).follow())
        assert "".join(pieces) == job.result()["text"]
        assert "".join(other.job(job.id).follow(after=7)) == job.result()["text"][7:]
    assert len(job.result()["logprobs"]) == len(job.result()["tokens"])


def test_a_job_that_generates_nothing_cannot_be_followed(session):
    with pytest.raises(graphmill.InvalidInput, match="generates no text"):
        list(session.submit_op("add", torch.ones(1), 1).follow())


@pytest.mark.slow
def test_an_endless_answer_leaves_room_for_everything_else(client, session, talker):
    graph = session.add_graph("g", f"hf:{talker}", max_batch=2)
    first, second = graph.submit_many(["a", "b"], params=ENDLESS)
    stream = first.follow()
    text = next(stream) + next(stream)
    assert session.run_op("add", torch.ones(1), 1) == [2]
    urgent = graph.run("c", params={"max_tokens": 9}, priority=5, timeout=60)
    assert urgent["tokens"] == generated(talker, "c", 9)
    with pytest.raises(graphmill.JobFailed, match="longer than its time_limit "):
        graph.run("d", params=ENDLESS, priority=5, time_limit=0.2, timeout=60)
    [worker], evictions = client.workers(), counter(client, "evictions")
    assert any(c.graph == "g" and c.bytes for c in worker.contexts)
    client.evict(worker.id, session.name)
    wait_until(lambda: counter(client, "evictions") > evictions)
    assert second.cancel()
    for _ in range(5):
        text += next(stream)
    assert first.cancel()
    with pytest.raises(graphmill.JobCancelled):
        list(stream)
    wait_until(lambda: not client.workers()[0].tasks)
    assert client.workers()[0].id == worker.id
    again = graph.submit("a", params=ENDLESS | {"max_tokens": 3 * len(text)})
    assert again.result()["text"].startswith(text)


@pytest.mark.slow
def test_turns_that_end_in_a_new_lease_compute_nothing_twice(client, session, talker):
    rivals = [client.session(f"{session.name}-{n}") for n in range(2)]
    graphs = [each.add_graph("g", f"hf:{talker}") for each in (session, *rivals)]
    for graph in graphs:
        graph.run("a", params={"max_tokens": 1})
    time.sleep(1.5)  # For a heartbeat.
    before = counter(client, "computed_tokens")
    jobs = [graph.submit("b", params={"max_tokens": 1500}) for graph in graphs]
    assert len({tuple(job.result()["tokens"]) for job in jobs}) == 1
    assert max(job.info().started_at for job in jobs) < min(job.info().ended_at for job in jobs)
    wait_until(lambda: counter(client, "computed_tokens") == before + 3 * 1500)
    for rival in rivals:
        rival.delete()


@pytest.mark.slow
def test_a_job_sees_the_steps_before_it_and_none_after(session, graph, llama):
    model = copy.deepcopy(original(llama)[0]).train()
    ids = torch.tensor([original(llama)[1](PROMPTS[3]).input_ids])
    batch = {"input_ids": ids, "labels": ids.clone()}
    model.config.use_cache = False
    train = session.add_graph("train", model, example=batch, optimizer={"name": "SGD", "lr": 0.3})
    optimizer, jobs, expected = torch.optim.SGD(model.parameters(), 0.3), [], []
    for _ in range(4):
        jobs.append(graph.submit(PROMPTS[3], params={"max_tokens": 12}))
        expected.append(generated(llama, PROMPTS[3], 12, model))
        train.submit(batch)
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    assert len(set(map(tuple, expected))) > 2
    assert [job.result()["tokens"] for job in jobs] == expected


@pytest.mark.slow
def test_a_rollout_changes_no_answer_that_is_under_way(session, talker):
    graph = session.add_graph("g", f"hf:{talker}")
    params = {"max_tokens": 1200}
    expected, job = graph.run("a", params=params), graph.submit("a", params=params)
    next(job.follow())
    session.set_variable("lm_head.weight", session.get_variable("lm_head.weight")[::-1].copy())
    assert graph.run("a", params={"max_tokens": 5})["tokens"] != expected["tokens"][:5]
    assert job.status() != "succeeded"
    assert job.result() == expected


@pytest.mark.slow
def test_a_stream_goes_on_through_deaths_and_only_what_was_in_flight_is_redone(fleet, talker):
    scheduler, _ = fleet.start_scheduler(), fleet.start_worker()
    graph = fleet.client.session("s").add_graph("g", f"hf:{talker}", max_batch=4)
    params = {"max_tokens": 1000, "temperature": 1, "seed": 4, "stop": "never"}
    job = graph.submit("Once", params=params)
    short = graph.submit_many([f"{n}" for n in range(60)], params={"max_tokens": 30})
    faults, text = [scheduler.restart, fleet.kill_worker_process], ""
    for piece in job.follow():
        text += piece
        if faults and len(text) > 250 * (3 - len(faults)):
            faults.pop()()
    assert not faults
    assert text == job.result()["text"] == graph.run("Once", params=params)["text"]
    assert text == spelled(talker, job.result()["tokens"])
    assert [j.result()["tokens"] for j in short[::7]] == [
        generated(talker, f"{n}", 30) for n in range(0, 60, 7)
    ]
    assert job.info().attempts == 2
    assert 0 < sum(other.info().attempts > 1 for other in short) <= 4


@pytest.mark.slow
def test_a_small_budget_preempts_and_changes_no_answer(fleet, llama):
    fleet.start_scheduler(), fleet.start_worker(memory="300000")
    graph = fleet.client.session("s").add_graph("g", f"hf:{llama}")
    prompts = [f"{n} is a number" for n in range(12)]
    answers = graph.map(prompts, params={"max_tokens": 100})
    assert [a["tokens"] for a in answers] == [generated(llama, p, 100) for p in prompts]
    wait_until(lambda: counter(fleet.client, "preemptions"))
    assert sum(context.bytes for context in fleet.workers()[0].contexts) <= 300_000


@pytest.mark.slow
def test_long_prompts_whose_caches_do_not_fit_together_all_get_through(fleet, talker):
    fleet.start_scheduler(), fleet.start_worker(memory="3000000")
    first, second = map(fleet.client.session, "ab")
    graphs = [session.add_graph("g", f"hf:{talker}") for session in (first, second)]
    graphs.append(first.add_graph("sibling", f"hf:{talker}"))
    params = {"max_tokens": 2}
    for graph in graphs:
        graph.run("a", params=params)
    jobs = [graph.submit(f"{n}" * 8000, params=params) for n, graph in enumerate(graphs)]
    assert all(len(job.result(timeout=60)["tokens"]) == 2 for job in jobs)
    time.sleep(1.5)  # For a heartbeat.
    assert counter(fleet.client, "computed_tokens") < 3 * 3 * 8000
