import json

import pytest

from benchmarks.tests.scripted_peer import COMMAND
from benchmarks.transcription import benchmark, build_requests, clip_seconds, differing_words
from tailrace import TailraceError
from tests.support.audio import as_file, noise


def test_changed_added_and_dropped_words_count_and_punctuation_does_not():
    assert differing_words([" It's cold, today."], ["it's cold today"]) == 0
    assert differing_words(["a red cat", "so we go", "yes"], ["a big cat", "we go", "yes and no"]) == 4


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no clip"),
        ({"a.txt": b"text"}, r"a\.txt"),
        ({"a.wav": as_file(noise(31))}, r"lasts 31\.0 s"),
    ],
    ids=["empty", "no audio", "too long"],
)
def test_a_folder_of_unusable_clips_is_refused(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(TailraceError, match=message):
        clip_seconds(tmp_path)


def test_no_round_can_find_the_clips_of_another_in_a_cache(tmp_path):
    (clip := tmp_path / "a.wav").write_bytes(as_file(noise(1)))
    [first], [second] = (build_requests({"paths": [str(clip)], "language": "en"}) for _ in range(2))
    assert first.audio == second.audio
    assert first.cache_salt != second.cache_salt


@pytest.mark.slow
async def test_every_target_gets_the_clips_and_other_words_are_shown(random_whisper, tmp_path, capsys):
    (clips := tmp_path / "clips").mkdir()
    for seconds in (1, 2):
        (clips / f"{seconds}.wav").write_bytes(as_file(noise(seconds)))
    output, targets = tmp_path / "out.json", ("redis --kv-cache-tokens 8192", f"peer={COMMAND} transcribes")
    await benchmark(model=str(random_whisper), target=targets, clips=clips, rounds=2, output=output)
    results = json.loads(output.read_text())
    assert results["audio_seconds"] == 3
    assert [len(each) for part in ("seconds", "texts") for each in results[part].values()] == [2] * 4
    assert capsys.readouterr().out.count("  peer: heard in en") == 2
