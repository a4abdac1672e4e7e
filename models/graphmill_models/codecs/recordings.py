"""An audio file as Whisper hears it: log-mel frames, 100 a second, in windows of 30 seconds.

An hour's samples would take 230 MB, so they are never all in memory. The file is read once to find
its length and its loudest point, which sets the floor of every frame, and again window by window.
"""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphmill_models import limits
from graphmill_models.arrays import Array
from graphmill_models.codecs.codec import require
from graphmill_models.errors import InvalidInput

if TYPE_CHECKING:
    import av

SAMPLE_RATE = 16_000
FRAME_SAMPLES = 400
HOP_SAMPLES = 160
WINDOW_FRAMES = 3000
FREQUENCIES = FRAME_SAMPLES // 2 + 1
FRAME_SECONDS = HOP_SAMPLES / SAMPLE_RATE

_WINDOW_SAMPLES = WINDOW_FRAMES * HOP_SAMPLES
_DECADES = 8.0
"""Of power, between the loudest point and the floor."""
_HANN = np.hanning(FRAME_SAMPLES + 1)[:-1].astype(np.float32)

_CONTAINERS = "aac,aiff,amr,asf,au,caf,flac,matroska,mov,mp3,mpeg,ogg,w64,wav"
"""FFmpeg also reads playlists, which would have it open other files and addresses."""


class Recording:
    def __init__(self, file: bytes, mel_filters: Array) -> None:
        self._file, self._filters = file, mel_filters
        self.seconds, self.frames, self._loudest = 0.0, 0, -np.inf
        for block in self._blocks():
            self.frames += len(block)
            self._loudest = max(self._loudest, block.max())
        self._unread = self._blocks()
        self._start, self._held = 0, np.empty((0, mel_filters.shape[1]), np.float32)

    def window(self, start: int) -> Array:
        """Bands by frames, from that frame on. `start` never goes back."""
        while True:
            passed = min(start - self._start, len(self._held))
            self._start, self._held = self._start + passed, self._held[passed:]
            if len(self._held) >= WINDOW_FRAMES or (block := next(self._unread, None)) is None:
                break
            self._held = np.concatenate([self._held, block])
        frames = np.maximum(self._held[:WINDOW_FRAMES], self._loudest - _DECADES)
        return np.pad((frames.T + 4) / 4, ((0, 0), (0, WINDOW_FRAMES - len(frames))))

    def _blocks(self) -> Iterator[Array]:
        rest = np.empty(0, np.float32)
        for samples in self._with_margins():
            rest = np.concatenate([rest, samples])
            if len(rest) >= FRAME_SAMPLES:
                frames = sliding_window_view(rest, FRAME_SAMPLES)[::HOP_SAMPLES]
                rest = rest[len(frames) * HOP_SAMPLES :]
                power = np.abs(np.fft.rfft(frames * _HANN)).astype(np.float32) ** 2
                # Not `@`: NumPy's BLAS would leave threads spinning on the cores that torch uses.
                bands = np.einsum("tf,fb->tb", power, self._filters)
                yield np.log10(np.maximum(bands, 1e-10))

    def _with_margins(self) -> Iterator[Array]:
        """A frame is centred on its moment, so the first and last reach into a mirror image."""
        half, count, end = FRAME_SAMPLES // 2, 0, np.empty(0, np.float32)
        for samples in _read_samples(self._file):
            is_first, count = not count, count + len(samples)
            _check_length(count / SAMPLE_RATE)
            if is_first:
                samples = np.pad(samples, (0, _WINDOW_SAMPLES - len(samples)))
                yield samples[half:0:-1]
            yield samples
            end = np.concatenate([end, samples[-half:]])[-half:]
        if not count:
            raise InvalidInput("the recording is empty")
        self.seconds = count / SAMPLE_RATE
        yield end[-2::-1][: half - HOP_SAMPLES]


def _read_samples(file: bytes) -> Iterator[Array]:
    """The first audio track in mono, a window at a time."""
    require("av", "av")
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, frame_size=_WINDOW_SAMPLES)
    try:
        with av.open(io.BytesIO(file), "r", options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidInput("the file has no audio track")
            _check_length((container.duration or 0) / av.time_base)
            for frame in container.decode(audio=0):
                frame.pts = None  # Gaps in a file's clock are no gaps in its sound.
                yield from map(_finite, resampler.resample(frame))
            yield from map(_finite, resampler.resample(None))
    except (av.FFmpegError, ValueError) as error:
        raise InvalidInput(
            "cannot read the recording, which should be WAV, MP3, FLAC, Ogg, M4A, WebM or the "
            f"like: {getattr(error, 'strerror', None) or error}"
        ) from None


def _finite(frame: "av.AudioFrame") -> Array:
    if not np.isfinite(samples := frame.to_ndarray()[0]).all():
        raise InvalidInput("the recording has samples that are not finite")
    return np.asarray(samples)


def _check_length(seconds: float) -> None:
    if seconds > limits.AUDIO_HOURS * 3600:
        raise InvalidInput(
            f"a recording lasts at most {limits.AUDIO_HOURS} hours; got {seconds / 3600:.1f}"
        )
