"""Audio files become the features that transformers makes of their samples."""

import numpy as np
import pytest
import transformers

from graphmill_models import limits
from graphmill_models.codecs.recordings import WINDOW_FRAMES, Recording
from graphmill_models.errors import InvalidInput
from tests.speech import saved

EXTRACTOR = transformers.WhisperFeatureExtractor()
FILTERS = EXTRACTOR.mel_filters.astype(np.float32)


def sweep(samples):
    """A rising tone that grows louder, over a little noise."""
    time = np.arange(samples) / 16_000
    noise = np.random.default_rng(0).normal(0, 1e-3, samples)
    return (np.sin(2000 * time + 40 * time**2) * (0.01 + time / 200) + noise).astype(np.float32)


@pytest.mark.parametrize("count", [1, 16_000, 480_000, 480_001, 480_170, 1_100_123])
def test_every_window_equals_the_feature_extractors(count):
    whole = {"truncation": False, "padding": "longest"} if count > 480_000 else {}
    [expected] = EXTRACTOR(sweep(count), sampling_rate=16_000, **whole).input_features
    recording = Recording(saved(sweep(count)), FILTERS)
    assert (recording.frames, recording.seconds) == (expected.shape[1], count / 16_000)
    for start in (start for start in (0, 0, 2, 2999, 6500) if start < recording.frames):
        window, part = recording.window(start), expected[:, start : start + WINDOW_FRAMES]
        np.testing.assert_allclose(window[:, : part.shape[1]], part, atol=2e-4)
        assert window.shape == (80, WINDOW_FRAMES)
        assert not window[:, part.shape[1] :].any()


@pytest.mark.parametrize(
    ("format", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s16le", 44_100, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("flac", "flac", 48_000, "stereo"),
        ("mp3", "mp3", 44_100, "stereo"),
        ("ogg", "libopus", 48_000, "mono"),
        ("webm", "libopus", 48_000, "stereo"),
        ("mp4", "aac", 44_100, "stereo"),
        ("aiff", "pcm_s16be", 22_050, "mono"),
    ],
)
def test_the_usual_formats_hold_the_same_sound(format, codec, rate, layout):
    samples = sweep(48_000) * 20
    recording = Recording(saved(samples, format, codec, rate, layout), FILTERS)
    assert recording.seconds == pytest.approx(3, abs=0.1)
    loudest = [
        r.window(0)[:, 20:280].argmax(0) for r in (recording, Recording(saved(samples), FILTERS))
    ]
    assert np.abs(loudest[0] - loudest[1]).max() <= 1


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(saved(sweep(16_000)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match="cannot read the recording"):
        Recording(b"ffconcat version 1.0\nfile private.wav\n", FILTERS)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (b"", "cannot read"),
        (b"Dear Sir", "cannot read"),
        (saved(sweep(10))[:-40], "empty|cannot read"),
        (saved(np.full(10, np.nan, np.float32)), "not finite"),
    ],
)
def test_what_is_no_recording_is_refused(file, reason):
    with pytest.raises(InvalidInput, match=reason):
        Recording(file, FILTERS)


def test_too_long_a_recording_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_HOURS", 1 / 3600)
    with pytest.raises(InvalidInput, match="lasts at most"):
        Recording(saved(sweep(32_000)), FILTERS)
