"""Recordings for tests, spoken by eSpeak."""

import io
import shutil
import subprocess
from functools import cache

import av
import numpy as np

from tests.services import require

WHISPER = "openai/whisper-tiny"
SHORT = "Please send a receipt for my order."
LONG = " ".join(
    f"On {day}, the parcel was {fate}, and nobody could say why."
    for day in ("Monday", "Tuesday", "Friday")
    for fate in ("left in the rain", "sent to the wrong house", "lost again", "found at the office")
)


@cache
def spoken(text, voice="en"):
    """Mono samples, 16,000 a second."""
    require(shutil.which("espeak-ng"), "espeak-ng")
    command = ["espeak-ng", "--stdout", "-s", "140", "-v", voice, text]
    resampler = av.AudioResampler("flt", "mono", 16_000)
    with av.open(io.BytesIO(subprocess.run(command, capture_output=True).stdout)) as file:
        frames = [new for frame in file.decode(audio=0) for new in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def saved(samples, format="wav", codec="pcm_f32le", rate=16_000, layout="mono"):
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = 16_000
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()
