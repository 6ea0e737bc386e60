"""faster-whisper, batched and greedy, as a target of `benchmarks.transcription`."""

import argparse
import os
from bisect import bisect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

from benchmarks.peers.channel import serve

_RATE = 16_000


def transcribe_batch(model: Any, paths: list[str], language: str) -> list[str]:
    """The pipeline batches the parts of one recording, so the clips are joined and their bounds given."""
    clips = [decode_audio(path, _RATE) for path in paths]
    ends = np.cumsum([len(clip) for clip in clips]) / _RATE
    segments, _ = BatchedInferencePipeline(model).transcribe(
        np.concatenate(clips),
        language=language,
        clip_timestamps=[{"start": start, "end": end} for start, end in zip([0, *ends], ends, strict=False)],
        batch_size=len(clips),
        beam_size=1,
        temperature=0,
        without_timestamps=True,
    )
    texts = [""] * len(clips)
    for segment in segments:
        texts[bisect(ends, (segment.start + segment.end) / 2)] += segment.text
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="what `ct2-transformers-converter` wrote")
    parser.add_argument("--compute-type", default="int8")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--streams", type=int, default=1, help="batches at once, which divide the cores")
    options = parser.parse_args()
    model = WhisperModel(
        options.folder,
        device="cpu",
        compute_type=options.compute_type,
        cpu_threads=max(1, len(os.sched_getaffinity(0)) // options.streams),
        num_workers=options.streams,
    )

    def transcribe(question: dict[str, Any]) -> list[str]:
        paths, size = question["paths"], options.batch_size
        parts = [paths[start : start + size] for start in range(0, len(paths), size)]
        batches = streams.map(lambda part: transcribe_batch(model, part, question["language"]), parts)
        return [text for batch in batches for text in batch]

    with ThreadPoolExecutor(options.streams) as streams:
        serve(transcribe)


if __name__ == "__main__":
    main()
