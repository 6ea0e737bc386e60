"""Transcribing short clips through Redis, beside a peer, with a comparison of their words."""

import asyncio
import re
import subprocess
import uuid
from contextlib import AsyncExitStack
from difflib import SequenceMatcher
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import soundfile

from benchmarks.command_line import Positive, run_command
from benchmarks.report import describe_machine, write_json
from benchmarks.targets.script import script
from benchmarks.targets.spec import parse_targets
from benchmarks.turns import SPEED_HEADINGS, USAGE, deploy, speed_cells, take_turns
from tailrace import AsyncClient, Request, TailraceError, Transcription
from tailrace_engine import EngineConfig

WINDOW_SECONDS = 30
SENTENCES = (
    "Good morning, and thank you for calling. Please tell me your name and how I can help you today.",
    "The train to the city leaves in the afternoon, so we have time to eat something before we go.",
    "My sister is a doctor at the hospital, and she usually comes home very late in the evening.",
    "It is going to be cold tomorrow, with a strong wind from the north and some snow in the mountains.",
    "The company said that it would open a new office next year and look for people to work there.",
    "If you have any questions about this information, please send a message to the manager.",
    "The children were playing in the garden while their mother was reading a book by the window.",
    "I would like to know how much it costs to stay at the hotel for a week during the summer.",
)


def speak(folder: Path) -> None:
    for number, sentence in enumerate(SENTENCES):
        command = ["espeak-ng", "-v", "en-us", "-s", "150", "-w", str(folder / f"{number}.wav"), sentence]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise TailraceError(f"cannot run espeak-ng: {error}. Install it, or give --clips") from error


def clip_seconds(folder: Path) -> dict[str, float]:
    """By path. Engines cut longer audio at different places, so a clip must fit one window."""
    try:
        seconds = {str(path.resolve()): soundfile.info(path).duration for path in sorted(folder.iterdir())}
    except (OSError, soundfile.SoundFileError) as error:
        raise TailraceError(f"--clips must be a folder of audio files: {error}") from error
    if not seconds:
        raise TailraceError(f"{folder} holds no clip")
    for path, length in seconds.items():
        if length > WINDOW_SECONDS:
            raise TailraceError(f"{path} lasts {length:.1f} s, and a clip may last {WINDOW_SECONDS}")
    return seconds


def words_of(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def differing_words(texts: list[str], references: list[str]) -> int:
    """Count the words that were changed, added or dropped. Case and punctuation do not count."""
    return sum(
        max(end - start, other_end - other_start)
        for pair in zip(texts, references, strict=True)
        for kind, start, end, other_start, other_end in SequenceMatcher(
            None, words_of(pair[0]), words_of(pair[1]), autojunk=False
        ).get_opcodes()
        if kind != "equal"
    )


def build_requests(question: dict[str, Any]) -> list[Request]:
    """Each round has its own salt, as a worker would otherwise find the clips' encodings in its cache."""
    options, salt = Transcription(language=question["language"]), uuid.uuid4().hex
    clips = (Path(path).read_bytes() for path in question["paths"])
    return [Request(audio=clip, transcription=options, cache_salt=salt) for clip in clips]


async def through_redis(client: AsyncClient, question: dict[str, Any]) -> list[str]:
    ids = await client.submit_many(build_requests(question))
    return [result.text for result in await asyncio.gather(*map(client.result, ids))]


async def benchmark(
    *,
    model: str = "openai/whisper-tiny",
    target: tuple[str, ...] = ("redis",),
    clips: Path | None = None,
    language: str = "en",
    rounds: Positive = 3,
    output: Path | None = None,
) -> None:
    """Time each target on all the clips at once, in turns, from files to texts.

    Parameters
    ----------
    target
        `[NAME=]redis [OPTIONS]` with engine options of its own, or `NAME=script COMMAND` for a script of
        `benchmarks.peers`. Repeatable.
    clips
        A folder of WAV, FLAC, MP3 or Ogg files of up to 30 s. Unset has `espeak-ng` speak eight sentences.
    output
        Where to write the results as JSON.
    """
    specs = parse_targets(target, ("redis", "script"), USAGE)
    write_json(output, {})
    async with AsyncExitStack() as stack:
        if clips is None:
            speak(clips := Path(stack.enter_context(TemporaryDirectory())))
        lengths = clip_seconds(clips)
        ways = {}
        for spec in specs:
            if spec.kind == "script":
                ways[spec.name] = await stack.enter_async_context(script(spec.arguments))
            else:
                ways[spec.name] = (await deploy(stack, spec.engine_config(EngineConfig(model=model))))(
                    through_redis
                )
        question = {"paths": list(lengths), "language": language}
        seconds, texts = await take_turns(ways, question, question, rounds)

    audio_seconds, first, machine = sum(lengths.values()), specs[0].name, describe_machine()
    facts = {"model": model, "machine": machine, "audio_seconds": audio_seconds}
    write_json(output, {**facts, "seconds": seconds, "texts": texts})
    words = sum(len(words_of(text)) for text in texts[first])
    print(f"{model}, {len(lengths)} clips of {audio_seconds:.1f} s and {words} words in all, on {machine}\n")
    print(f"| Target | Seconds of audio a second | {SPEED_HEADINGS} | Words unlike the first's |")
    print("| --- | --- | --- | --- | --- |")
    for name in ways:
        speed = speed_cells(audio_seconds, seconds[name], seconds[first], decimals=1)
        print(f"| {name} | {speed} | {differing_words(texts[name], texts[first])} |")
    for path, *versions in zip(lengths, *texts.values(), strict=True):
        if any(words_of(text) != words_of(versions[0]) for text in versions):
            print(f"\n{Path(path).name}:")
            print("\n".join(f"  {name}: {text.strip()}" for name, text in zip(ways, versions, strict=True)))


if __name__ == "__main__":
    run_command(benchmark)
