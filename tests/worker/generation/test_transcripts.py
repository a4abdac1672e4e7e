"""Whisper's transcripts equal those of its own `generate`, however long the recording."""

from functools import cache

import numpy as np
import pytest
import transformers

from graphmill_models.api.protocol import Piece
from graphmill_models.errors import InvalidInput
from tests.pretrained import available
from tests.speech import LONG, SHORT, WHISPER, saved, spoken
from tests.worker.generation.rig import Rig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig():
    return Rig(available(WHISPER))


@cache
def whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    return model, transformers.WhisperProcessor.from_pretrained(WHISPER)


def heard(samples, **settings):
    model, processor = whisper()
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 480_000 else {}
    features = processor(samples, sampling_rate=16_000, return_tensors="pt", **whole)
    return model.generate(features.input_features, **settings)


def test_short_recordings_share_steps_and_equal_generate(rig):
    english, german = spoken(SHORT), spoken("Guten Morgen. Ich habe eine Frage.", "de")
    asked = [
        (english, {}),
        (german, {}),
        (german, {"task": "translate", "language": "German"}),
        (english, {"language": "fr"}),
        (np.zeros(100, np.float32), {}),
    ]
    answers = rig.finish([rig.open(saved(samples), **params) for samples, params in asked], 9999)
    assert [a["tokens"] for a in answers] == [heard(s, **params)[0].tolist() for s, params in asked]
    assert [answer["language"] for answer in answers[:4]] == ["en", "de", "de", "fr"]
    assert "my order" in answers[0]["text"]


def test_a_long_recording_equals_generate_and_can_be_resumed_in_a_later_window(rig):
    samples, sequence = spoken(LONG), rig.open(saved(spoken(LONG)), timestamps=True)
    expected = heard(samples, return_timestamps=True, return_segments=True)
    [answer] = rig.finish([sequence])
    assert answer["seconds"] > 45
    assert answer["tokens"] == expected["sequences"][0].tolist()
    times = [float(s[edge]) for s in expected["segments"][0] for edge in ("start", "end")]
    found = [segment[edge] for segment in answer["segments"] for edge in ("start", "end")]
    assert found == pytest.approx(np.minimum(times, answer["seconds"]), abs=0.011)
    assert answer["text"] == " ".join(segment["text"] for segment in answer["segments"])

    resumed = rig.open(saved(samples), timestamps=True)
    resumed.resume([Piece(sequence.drawn[:-10])])
    assert 0 < len(resumed.text) < len(answer["text"])
    assert rig.finish([resumed]) == [answer]


def test_recordings_take_turns_if_only_one_encoders_output_fits(rig):
    small = Rig(WHISPER, budget=30 * 2**20)
    file = saved(spoken(SHORT))
    assert small.tokens([file, file], 9999) == rig.tokens([file]) * 2
    assert "out of memory: the encoder's output" in Rig(WHISPER, budget=2**22).run(file)


def test_an_unknown_language_is_refused(rig):
    with pytest.raises(InvalidInput, match="got language 'elvish'"):
        rig.open(b"", language="elvish")
