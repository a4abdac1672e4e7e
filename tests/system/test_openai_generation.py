"""OpenAI's routes for generation, speech and batches, through its own client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from sentence_transformers import SentenceTransformer

from tests.client.hf.tiny import TEXTS, save_bert
from tests.cluster import wait_until
from tests.generators import chat, generated, save_generator, spelled
from tests.pretrained import available
from tests.speech import SHORT, WHISPER, saved, spoken

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

MODEL, HELLO = "talk.llama", chat("Hello")["messages"]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"max_position_embeddings": 2**15, "generation": {"suppress_tokens": [2]}}
    return save_generator(tmp_path_factory.mktemp("llama"), **sizes)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    bert = save_bert(tmp_path_factory.mktemp("bert"), "BertModel")
    SentenceTransformer(bert).save(folder := str(tmp_path_factory.mktemp("embed")))
    return folder


@pytest.fixture(scope="module", autouse=True)
def talk(client, llama, embedder, tmp_path_factory):
    session = client.session("talk")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHMILL_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, model in {"llama": llama, "embed": embedder, "ear": available(WHISPER)}.items():
            session.add_graph(name, f"hf:{model}", prefix=f"{name}.", compile="never")
    yield session
    session.delete()


def connect(url, token="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def api(cluster):
    with connect(cluster.url) as api:
        yield api


def test_a_chat_is_answered_whole_or_streamed_and_can_be_carried_on(api, llama):
    tokens, asked = generated(llama, chat("Hello"), 40), {"model": MODEL, "max_tokens": 40}
    whole = api.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=2, **asked)
    type(whole).model_validate(whole.model_dump())
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == (spelled(llama, tokens), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (25, 40)
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 40

    usage = {"stream_options": {"include_usage": True}}
    with api.chat.completions.stream(messages=HELLO, **usage, **asked) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.content == choice.message.content
    assert (streamed.choices[0].message.role, chunks[-1].usage) == ("assistant", whole.usage)

    parts = {"role": "user", "content": [{"type": "text", "text": "More"}]}
    later = api.chat.completions.create(messages=[*HELLO, choice.message, parts], **asked)
    expected = generated(llama, chat("Hello", choice.message.content, "More"), 40)
    assert later.choices[0].message.content == spelled(llama, expected)


def test_several_prompts_and_choices_keep_their_places_in_a_stream(api, llama):
    asked = {"model": MODEL, "prompt": ["a", "Once"], "n": 2, "max_tokens": 150}
    greedy = api.completions.create(**asked, logprobs=1)
    expected = [
        spelled(llama, generated(llama, prompt, 150)) for prompt in ("a", "a", "Once", "Once")
    ]
    assert [choice.text for choice in greedy.choices] == expected
    assert greedy.usage.prompt_tokens == 5
    assert len(greedy.choices[0].logprobs.token_logprobs) == 150

    texts = [""] * 4
    for chunk in api.completions.create(**asked, temperature=1, seed=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [c.text for c in api.completions.create(**asked, temperature=1, seed=3).choices]
    seeded = api.completions.create(**asked, temperature=1, extra_body={"options": {"seed": 3}})
    assert texts == [choice.text for choice in seeded.choices]
    assert len(set(texts)) == 4


def test_a_response_format_is_enforced(api):
    class Ticket(pydantic.BaseModel):
        team: Literal["billing", "repairs"]
        urgent: bool

    reply = api.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Ticket)
    assert isinstance(reply.choices[0].message.parsed, Ticket)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"logit_bias": {"5": 10}}, "logit_bias"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": "user", "content": "a", "name": "b"}]}, "name"),
        ({"messages": chat("x" * 40_000)["messages"]}, "40,020 tokens.* 32,768"),
        ({"model": "talk.embed"}, "is for sentence-embedding"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(api, fields, named, stream):
    with pytest.raises(openai.BadRequestError, match=named):
        api.chat.completions.create(**{"model": MODEL, "messages": HELLO, **fields}, stream=stream)


def test_what_asks_for_nothing_is_taken(api):
    idle = {"tools": [], "logit_bias": {}, "user": "me", "store": False, "stop": None, "n": 1}
    messages = [{"role": "developer", "content": "Be brief"}, *HELLO]
    reply = api.chat.completions.create(model=MODEL, messages=messages, max_tokens=2, **idle)
    assert reply.usage.completion_tokens == 2


@pytest.mark.parametrize("ends", ["by hanging up", "by a cancel"])
def test_a_stream_and_its_job_end_together(api, client, ends):
    with api.completions.create(model=MODEL, prompt="a", max_tokens=30_000, stream=True) as stream:
        job = client.job(next(stream).id.removeprefix("cmpl-"))
        if ends == "by a cancel":
            job.cancel()
            with pytest.raises(openai.APIError, match="cancelled"):
                list(stream)
    assert job.wait(timeout=20) == "cancelled"


def test_a_recording_is_transcribed_in_each_format(api, talk, tmp_path):
    (path := tmp_path / "call.mp3").write_bytes(saved(spoken(SHORT), "mp3", "mp3"))
    asked = {"model": "talk.ear", "file": path}
    text = api.audio.transcriptions.create(**asked).text
    assert "my order" in text
    assert text == talk.graph("ear").run(path)["text"]
    assert api.audio.transcriptions.create(**asked, response_format="text").strip() == text
    timed = api.audio.transcriptions.create(
        **asked, response_format="verbose_json", timestamp_granularities=["segment"], language="en"
    )
    assert 0 == timed.segments[0].start < timed.segments[0].end <= timed.duration < 5
    srt = api.audio.transcriptions.create(**asked, response_format="srt")
    assert srt.startswith("1\n00:00:00,000 --> 00:00:0")
    assert timed.segments[0].text in api.audio.translations.create(**asked, response_format="vtt")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": "Names"}, "prompt"),
        ({"timestamp_granularities": ["word"]}, "word"),
        ({"language": "xx"}, "language"),
        ({}, "cannot read the recording"),
    ],
)
def test_a_transcription_is_refused_with_the_cause(api, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        api.audio.transcriptions.create(model="talk.ear", file=b"no sound", **fields)


def start_batch(api, bodies, endpoint=CHAT, model=MODEL, change=lambda text: text):
    lines = (
        {"custom_id": f"r{n}", "method": "POST", "url": endpoint, "body": {"model": model, **body}}
        for n, body in enumerate(bodies)
    )
    file = api.files.create(
        file=change("\n".join(map(json.dumps, lines))).encode(), purpose="batch"
    )
    return api.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def collect(api, batch):
    """The batch as it ended, and the lines of its two files by their ids."""
    wait_until(lambda: api.batches.retrieve(batch.id).status not in ("in_progress", "cancelling"))
    batch = api.batches.retrieve(batch.id)
    type(batch).model_validate(batch.model_dump())
    files = (batch.output_file_id, batch.error_file_id)
    texts = (api.files.content(file).content.splitlines() if file else [] for file in files)
    return batch, *({line["custom_id"]: line for line in map(json.loads, text)} for text in texts)


def test_a_batch_of_chats_answers_each_line_as_the_route_does(api, talk):
    bodies = [chat(f"{n}") | {"max_tokens": 3 + n // 2 % 3} for n in range(300)]
    bodies[7], bodies[9] = chat("x" * 40_000), bodies[9] | {"n": 2, "temperature": 1, "seed": 1}
    started = start_batch(api, bodies, change=lambda t: "\ufeff" + t.replace("\n", "\r\n\r\n"))
    api.files.delete(started.input_file_id)
    batch, outputs, errors = collect(api, started)
    assert (batch.status, *batch.request_counts.model_dump().values()) == ("completed", 299, 1, 300)
    assert "40,020 tokens" in errors["r7"]["response"]["body"]["error"]["message"]
    for n in (0, 8, 9, 10, 299):
        direct = api.chat.completions.create(model=MODEL, **bodies[n]).to_dict()
        found = outputs[f"r{n}"]["response"]["body"]
        assert (found["choices"], found["usage"]) == (direct["choices"], direct["usage"])
    assert batch.id in [listed.id for listed in api.batches.list(limit=1)]
    assert not talk.groups()


def test_a_batch_of_embeddings(api, embedder):
    bodies = [{"input": TEXTS[0]}, {"input": TEXTS[1:3]}, {"input": TEXTS[3]}]
    _, outputs, errors = collect(api, start_batch(api, bodies, "/v1/embeddings", "talk.embed"))
    found = [e["embedding"] for line in outputs.values() for e in line["response"]["body"]["data"]]
    np.testing.assert_allclose(found, SentenceTransformer(embedder).encode(TEXTS[:3]), atol=1e-5)
    assert errors["r2"]["response"]["body"]["error"]["code"] == "context_length_exceeded"


def test_a_live_request_passes_a_batch_and_a_cancel_keeps_what_was_done(api, client):
    batch = start_batch(api, [chat("a") | {"max_tokens": n} for n in (1, *[30_000] * 60)])
    wait_until(lambda: api.batches.retrieve(batch.id).request_counts.completed)
    assert api.completions.create(model=MODEL, prompt="a", max_tokens=2, timeout=30).choices
    batch, outputs, errors = collect(api, api.batches.cancel(batch.id))
    assert (batch.status, list(outputs), len(errors)) == ("cancelled", ["r0"], 60)
    acts = [entry.action for entry in client.audit(session="talk") if entry.target == batch.id]
    assert acts == ["batch.cancel"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"r1"', '"r0"', "line 2: an earlier line has the custom_id 'r0'"),
        ('"max_tokens": 2', '"top_p": 2', "line 2: .*top_p"),
        ('"max_tokens": 2', '"stream": true', "line 2: .*stream"),
        ('"max_tokens": 2', '"model": "other"', "line 2: a batch has one model"),
        ('"max_tokens": 2', '"options": {"keep_for": 1}', "line 2: .*no keep_for"),
        ("2}}", "2}", "line 2: .*truncated"),
        ("chat/", "", "line 1: its url"),
    ],
)
def test_a_bad_line_is_named_before_any_job_is_made(api, talk, old, new, reason):
    bodies = [chat("a") | {"max_tokens": n} for n in (1, 2)]
    with pytest.raises(openai.BadRequestError, match=reason):
        start_batch(api, bodies, change=lambda text: text.replace(old, new))
    assert not talk.groups()


def test_files_are_listed_read_and_deleted_by_their_tenant_alone(api, cluster):
    made = [api.files.create(file=(f"{n}.jsonl", b"x" * n), purpose="batch") for n in (1, 2**21)]
    assert [file.id for file in api.files.list(limit=1)][:2] == [made[1].id, made[0].id]
    assert api.files.retrieve(made[1].id) == made[1]
    assert api.files.content(made[1].id).content == b"x" * 2**21
    with pytest.raises(openai.NotFoundError):
        api.files.content(made[0].id, extra_headers={"Graphmill-Tenant": "other"})
    assert api.files.delete(made[0].id).deleted
    with pytest.raises(openai.NotFoundError):
        api.files.retrieve(made[0].id)
    with pytest.raises(openai.BadRequestError, match="purpose"):
        api.files.create(file=b"", purpose="fine-tune")


def test_a_batch_outlives_its_scheduler_even_in_the_middle_of_being_queued(fleet, llama):
    scheduler = fleet.start_scheduler()
    session = fleet.client.session("talk")
    session.add_graph("llama", f"hf:{llama}")
    with connect(fleet.url) as api, ThreadPoolExecutor() as pool:
        bodies = [chat(f"{n}") | {"max_tokens": 1 + n % 2} for n in range(4000)]
        creating = pool.submit(start_batch, api, bodies)
        wait_until(lambda: session.info().queued > 100)
        scheduler.restart()
        assert isinstance(creating.exception(), openai.APIConnectionError)
        fleet.start_worker()
        batch, outputs, _ = collect(api, *api.batches.list())
    assert (batch.status, list(outputs)) == ("completed", [f"r{n}" for n in range(4000)])
