"""Sound for tests.

`synthesized.flac` is no recording: espeak-ng 1.51 spoke it, and it was resampled to 16 kHz.

- From 0 s, `-v en-us -s 140`: The water runs under the old bridge. We will meet at the station in the
  morning.
- From 6 s, `-v es -s 135`: Buenos días, mi nombre es María y vivo en una casa grande.
"""

import io
from pathlib import Path

import av
import numpy as np
import soundfile

END, FIRST_TIMESTAMP = 50257, 50364
RATE = 16_000
ENGLISH, SPANISH = np.split(
    soundfile.read(Path(__file__).with_name("synthesized.flac"), dtype="float32")[0], [6 * RATE]
)


def as_file(samples, rate=RATE, format="WAV", **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, **options)
    return file.getvalue()


def encoded(samples, container, codec, rate=RATE, **options):
    """A file as FFmpeg writes it. `options` are the container's."""
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := io.BytesIO(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout="mono")
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def noise(seconds, seed=0):
    """Its loudness wanders, so that no two stretches look alike to a model."""
    random, count = np.random.default_rng(seed), int(seconds * RATE)
    loudness = np.repeat(random.uniform(0.01, 0.6, count // 4000 + 1) ** 3, 4000)[:count]
    return (random.standard_normal(count) * loudness).astype(np.float32)
