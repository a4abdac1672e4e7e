"""What a fine-tuning makes of its rows, before any server is involved."""

import json

import pytest
import torch
from PIL import Image

import graphmill
from graphmill import InvalidGraph, InvalidInput
from graphmill.tuning import models
from tests.client.hf.tiny import save_bert, save_vit
from tests.generators import TEMPLATE, chat, save_generator
from tests.tunings import plan_of

ROWS = [{"text": "good film " * (1 + n % 5), "label": "ab"[n % 2]} for n in range(40)]
CLEAN = "text,label\n" + "".join(f"{row['text'].strip()},{row['label']}\n" for row in ROWS)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("llama"))


def written(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


def learnt(plan):
    """Each training example's text, with what it learns in capitals."""
    spell = plan.task._tokenizer.decode
    return [
        "".join(
            spell(token).upper() if mark else spell(token)
            for token, mark in example.data.T.tolist()
        )
        for batch in plan.dataset.batches
        for example in batch
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n")),
        (
            "a.csv",
            "Tickets of March\n\n"
            + CLEAN.replace("text,label", "TEXT,Label").replace("b\n", "b \n\n"),
        ),
        ("a.tsv", CLEAN.replace(",", "\t").replace("text\tlabel", "review\tclass")),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
    ],
    ids=["spreadsheet", "title", "other names", "jsonl"],
)
def test_a_file_as_users_save_it_gives_the_same_batches(bert, tmp_path, name, text):
    assert plan_of(bert, written(tmp_path / name, text)).version == plan_of(bert, ROWS).version


def test_every_row_is_in_one_batch_and_each_label_is_held_out(bert):
    plan = plan_of(bert, [*ROWS, {"text": "bad", "label": "rare"}], batch_size=12)
    assert [len(batch) for batch in plan.dataset.batches] == [9, 9, 9, 10]
    assert sorted(example.label for [*batch] in plan.dataset.held_out for example in batch) == list(
        "aabb"
    )
    first, second = ([id(batch) for batch, *_ in plan.epoch(epoch)] for epoch in range(2))
    assert sorted(first) == sorted(second)
    assert first != second


def test_bad_rows_are_named_and_refuse_the_run_unless_they_are_skipped(bert, tmp_path, caplog):
    file = written(tmp_path / "a.csv", CLEAN + "no label,\n ,a\nx,a,extra\n")
    with pytest.raises(
        InvalidInput, match=r"3 of the 43 rows .*line 42: it has no label.*--skip-bad"
    ):
        plan_of(bert, file)
    assert [f"line {line}" in caplog.text for line in (41, 42, 43, 44)] == [False, True, True, True]
    assert "Skipping 3 of the 43 rows" in plan_of(bert, file, skip_bad_rows=True).task.notices[0]
    with pytest.raises(InvalidInput, match="row 2: no training row has its label 'c'"):
        plan_of(bert, ROWS, [ROWS[0], {"text": "x", "label": "c"}])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([10, "9", 1.0, "1"], ["1", "9", "10"]),
        (["YES", "No", "so-so"], ["No", "so-so", "YES"]),
        (["a", "A"], "differ only in case"),
        (["a"], "two labels or more"),
        ([["a"], ["b"]], "a row has one label"),
        ([n / 7 for n in range(60)], "Regression is not supported"),
    ],
)
def test_labels(bert, labels, expected):
    rows = [{"text": "film", "label": labels[n % len(labels)]} for n in range(60)]
    if isinstance(expected, list):
        assert plan_of(bert, rows).task.labels == expected
    else:
        with pytest.raises(InvalidInput, match=expected):
            plan_of(bert, rows)


def test_only_answers_are_learnt(llama):
    pair, talk = [{"prompt": "1+1=", "completion": "two"}], [chat("hi", "yo", "and", "bye")]
    assert learnt(plan_of(llama, pair, pair)) == ["1+1=TWO</S>"]
    assert learnt(plan_of(llama, talk, talk)) == [
        "<s>user: hi</s>\n<s>assistant: YO</S>\n<s>user: and</s>\n<s>assistant: BYE</S>\n"
    ]


def test_a_turn_that_the_template_later_rewrites_is_an_example_of_its_own(tmp_path):
    forgetful = TEMPLATE.replace("].strip()", "].split('|')[0 if loop.last else -1]")
    talk = [chat("hi", "think|yo", "and", "bye")]
    plan = plan_of(save_generator(tmp_path, template=forgetful), talk, talk)
    assert [text.count("THINK") + 2 * text.count("BYE") for text in learnt(plan)] == [1, 2]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("hi"), "no assistant's answer"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "role"),
        ({"prompt": "x" * 300, "completion": "y"}, "302 tokens, and --max-length is 256"),
        ({"text": "no label"}, "cannot tell what to learn"),
    ],
)
def test_what_a_language_model_cannot_learn_is_refused(llama, row, reason):
    with pytest.raises(InvalidInput, match=reason):
        plan_of(llama, [row] * 4)


def test_seeds_differ_in_the_bits_that_a_cpus_generator_reads(bert):
    plans = [plan_of(bert, ROWS, seed=seed) for seed in range(3)]
    seeds = [seed % 2**32 for plan in plans for n in range(2) for _, seed, _ in plan.epoch(n)]
    assert len(set(seeds)) == len(seeds)


def test_the_files_and_labels_are_named_and_no_file_has_both_roles(bert, tmp_path):
    first, second = (written(tmp_path / name, CLEAN) for name in ("a.csv", "b.csv"))
    told = " ".join(plan_of(bert, first, second).task.notices)
    assert f"40 rows of {first}, and evaluating on 40 of {second}" in told
    assert "2 labels are 'a' (20), 'b' (20)" in told
    with pytest.raises(InvalidInput, match=r"b\.csv is both trained and evaluated on"):
        plan_of(bert, [first, second], second)


def test_a_language_models_held_out_loss_does_not_depend_on_its_batches(llama):
    rows = [{"prompt": "x" * n, "completion": "y" * (9 - n)} for n in (1, 6)]
    plan = plan_of(llama, rows, rows)
    module, [examples] = plan.task.module(models.load(plan.task)).eval(), plan.dataset.held_out

    def losses(batch):
        return module(*map(torch.from_numpy, plan.task.collate(batch).values()))["loss"]

    torch.testing.assert_close(losses(examples), torch.cat([losses([one]) for one in examples]))


@pytest.mark.parametrize(
    "folders", ["train/cat test/cat", "learn/cat learn/dog check/cat check/dog"]
)
def test_a_folder_of_splits_and_a_wrong_kind_of_model_are_refused(bert, tmp_path, folders):
    for folder in folders.split():
        (file := tmp_path / "pets" / folder / "a.png").parent.mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(file)
    with pytest.raises(InvalidInput, match="splits and no classes"):
        plan_of(save_vit(tmp_path / "vit"), tmp_path / "pets")
    with pytest.raises(InvalidInput, match="holds images"):
        plan_of(bert, tmp_path / "pets")
    with pytest.raises(InvalidGraph, match="train a decoder"):
        plan_of(bert, [chat("a", "b")] * 4)


def test_a_wrong_setting_or_output_is_refused_before_any_work(bert, tmp_path):
    with pytest.raises(InvalidInput, match="did you mean 'epochs'"):
        graphmill.train(f"hf:{bert}", ROWS, tmp_path / "out", epoch=1)
    (tmp_path / "mine.txt").touch()
    with pytest.raises(InvalidInput, match="holds files that no fine-tuning wrote"):
        graphmill.train(f"hf:{bert}", ROWS, tmp_path)
