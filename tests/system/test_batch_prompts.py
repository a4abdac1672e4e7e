"""`graphmill run` with a model that generates: prompts made of rows, chats, and recordings."""

import json

import pytest

from tests.generators import chat, generated, save_generator, spelled
from tests.pretrained import available
from tests.speech import SHORT, WHISPER, saved, spoken
from tests.system.batches import command, read_csv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHMILL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def run(cluster, llama, tmp_path):
    def run(name, content, *flags, model=llama):
        (path := tmp_path / name).write_text(content)
        arguments = ("-o", out := tmp_path / "out.jsonl", "--url", cluster.url, *flags)
        outcome = command("run", f"hf:{model}", path, "--param", "max_tokens=8", *arguments)
        return outcome, out.exists() and list(map(json.loads, out.read_bytes().splitlines()))

    return run


def answer(model, prompt):
    return spelled(model, generated(model, prompt, 8))


def test_a_prompt_is_filled_from_each_row_and_asked_as_a_user(run, llama):
    table = "Tickets\nOrder.ID;TEXT\n7;Late {text}\n8;\n9;" + "x" * 300 + "\n"
    flags = ("--prompt", "{{{order.id}}} {text}", "--system", "Be brief")
    outcome, (good, empty, long) = run("in.csv", table, *flags)
    said = [{"role": "system", "content": "Be brief"}, *chat("{7} Late {text}")["messages"]]
    assert good["text"] == answer(llama, {"messages": said})
    assert (good["finish_reason"], good["completion_tokens"]) == ("length", 8)
    assert (empty["error"], outcome.status) == ("'TEXT' is empty", 1)
    assert "the model's context holds 256" in long["error"]
    assert "1 answer was cut short" in outcome.err


def test_without_a_template_the_prompt_is_continued(run, tmp_path_factory):
    model = save_generator(tmp_path_factory.mktemp("base"), template=None)
    _, [row] = run("in.jsonl", '{"text": "a", "n": 1.5}', "--prompt", "{text}={n}", model=model)
    assert row["generated_text"] == answer(model, "a=1.5")


def test_chats_and_plain_prompts_are_read_from_their_columns(run, llama):
    _, [row] = run("in.jsonl", json.dumps(chat("Hi", "Yes?", "So")))
    assert row["text"] == answer(llama, chat("Hi", "Yes?", "So"))
    _, [row] = run("in.tsv", "Messages\n" + json.dumps(chat("Hi")["messages"]), "--no-quotes")
    assert row["text"] == answer(llama, chat("Hi"))
    outcome, [row] = run("in.csv", "id,prompt\n1,Once upon\n")
    assert row["text"] == answer(llama, "Once upon")
    assert "add --prompt '{prompt}'" in outcome.err


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--prompt", "Summarise"], "names no column"),
        (["--prompt", "{text"], "Double any other brace"),
        (["--prompt", "{body}"], "body"),
        (["--prompt", "{text}", "-c", "text"], "no --column"),
        (["--system", "Be brief"], "needs --prompt"),
    ],
)
def test_a_prompt_that_cannot_be_meant_is_refused(run, flags, reason):
    outcome, rows = run("in.csv", "text\nhello\n", *flags)
    assert (outcome.status, rows) == (1, False)
    assert reason in outcome.err


def test_a_folder_of_recordings_is_transcribed(cluster, tmp_path):
    (calls := tmp_path / "calls" / "may").mkdir(parents=True)
    (calls / "A.MP3").write_bytes(saved(spoken(SHORT), "mp3", "mp3"))
    (calls / "broken.wav").write_text("no sound")
    (calls / "notes.txt").write_text("Call back")
    arguments = ("run", f"hf:{available(WHISPER)}", "--url", cluster.url)
    outcome = command(*arguments, calls.parent, "-o", calls / "out.csv")
    good, broken = read_csv(calls / "out.csv")
    assert (good["path"], good["language"], "my order" in good["text"]) == ("may/A.MP3", "en", True)
    assert "cannot read the recording" in broken["error"]
    assert "skipped other files (1 .txt)" in outcome.err

    (calls / "list.csv").write_text("caller,audio\nfirst,A.MP3\n")
    for source in ("list.csv", "A.MP3"):
        assert good["text"] in command(*arguments, calls / source).out
