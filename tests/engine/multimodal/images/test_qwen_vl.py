"""The tokens and pixels of Qwen's images and videos, against transformers' processors."""

import base64
import functools
import json
import math
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFile

from tailrace.client.affinity import derive_affinity
from tailrace.wire.codec import encode_json
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request, Sampling
from tailrace.wire.request_body import read_request_body
from tailrace.wire.requests import decode_request, encode_request
from tailrace_engine.checkpoint.vision.families import read_vision_settings
from tests.support.engines import Rig, Stream, content
from tests.support.gateway import CHAT, KEY_FLAGS, GatewayProcess
from tests.support.images import chat, data_url, file_of, greedy, look, noise, prompt_of, url_part
from tests.support.qwen_processors import qwen_inputs, qwen_processor
from tests.support.qwen_vl import (
    IMAGE_ID,
    PATCH,
    SPECIAL,
    START_ID,
    VIDEO_ID,
    Video,
    clip,
    save_random_qwen_vl,
    watch,
)
from tests.support.workers import WorkerProcess

GENERATIONS = "qwen2_vl", "qwen2_5_vl", "qwen3_vl"
ODD = Video([noise(seed, 43, 21) for seed in range(5)], 0.7)
ODD_URL = "data:video/jpeg;base64," + ",".join(base64.b64encode(file_of(f)).decode() for f in ODD.frames)
PARTS = [noise(1, 150, 70), "and:", ODD, noise(2, 5, 3), Video([noise(7, 7, 50), noise(8, 7, 50)], 30), "?"]
SLOTS = [{"type": "image"}, "and:", {"type": "video", "fps": 0.7}, {"type": "image"}]
SLOTS += [{"type": "video", "fps": 30}, "?"]
PATCHES = np.ones((16, 6 * PATCH**2), np.float32)
IMAGE = {"pixel_values": PATCHES, "image_grid_thw": [[1, 4, 4]]}
VIDEO = {"pixel_values_videos": PATCHES, "video_grid_thw": [[2, 2, 4]]}
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {}}}]


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    def rig_of(name):
        return Rig(str(save_random_qwen_vl(tmp_path_factory.mktemp(name), name)), max_image_tokens=1280)

    return functools.cache(rig_of)


@pytest.fixture
def rig(rigs):
    return rigs("qwen2_5_vl")


@pytest.fixture
def copy(rig, tmp_path):
    return Path(shutil.copytree(rig.checkpoint.folder, tmp_path / "copy"))


def change(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def patches_of(rig, placeholders):
    """The rows that transformers would make of the placeholders' bytes."""
    levels, rows = read_vision_settings(rig.checkpoint).image_processor.levels(), []
    for each in placeholders:
        frames = levels[np.arange(3)[:, None, None], each.content][[0, -1]]
        squares = frames.reshape(2, 3, each.grid[0], 2, PATCH, each.grid[1], 2, PATCH)
        rows.append(squares.transpose(2, 5, 3, 6, 1, 0, 4, 7).reshape(-1, 6 * PATCH**2))
    return np.concatenate(rows)


def assert_as_transformers(rig, parts, **options):
    expected = qwen_inputs(qwen_processor(rig.checkpoint.folder), parts, **options)
    token_ids, placeholders = prompt_of(rig, watch(*parts, mm_processor_kwargs=options), 2**16)
    assert token_ids == expected["input_ids"][0].tolist()
    images, videos = ([p for p in placeholders if token_ids[p.start] == id] for id in (IMAGE_ID, VIDEO_ID))
    np.testing.assert_array_equal(patches_of(rig, images), expected["pixel_values"])
    np.testing.assert_allclose(patches_of(rig, videos), expected["pixel_values_videos"], atol=1e-6)


def layout(prompt):
    return prompt[0], [(each.start, each.length, each.grid, each.frame_time) for each in prompt[1]]


def digests(rig, request):
    return [each.digest for each in prompt_of(rig, request)[1]]


def grids(rig, *parts, **options):
    return [each.grid for each in prompt_of(rig, watch(*parts, mm_processor_kwargs=options), 2**16)[1]]


@pytest.mark.parametrize("name", GENERATIONS)
def test_tokens_and_pixels_are_those_of_transformers(rigs, name):
    assert_as_transformers(rigs(name), PARTS)
    assert_as_transformers(rigs(name), PARTS, size={"shortest_edge": 1500, "longest_edge": 3000}, resample=2)


@pytest.mark.parametrize("name", GENERATIONS[1:])
def test_a_checkpoints_own_cap_on_frames_is_followed(rigs, name, tmp_path):
    folder = shutil.copytree(rigs(name).checkpoint.folder, tmp_path / "copy")
    change(folder / "video_preprocessor_config.json", cap_pixels_per_frame=True, max_video_tokens=9)
    assert_as_transformers(capped := Rig(str(folder)), PARTS)
    assert grids(capped, ODD) != grids(rigs(name), ODD)


@pytest.mark.parametrize(
    ("name", "times"), [("qwen2_vl", [None, 1, 2]), ("qwen2_5_vl", [None, 8, 17]), ("qwen3_vl", [None] * 3)]
)
def test_each_generation_places_frames_in_time_in_its_own_way(rigs, name, times):
    assert [each.frame_time for each in prompt_of(rigs(name), watch(ODD))[1]] == times


def test_every_form_of_a_video_gives_the_same_prompt_after_the_wire(rig):
    files, pixels = [file_of(frame) for frame in ODD.frames], np.stack(ODD.frames)
    sources = files, [*map(data_url, ODD.frames)], list(pixels), pixels, pixels.transpose(0, 3, 1, 2) / 255
    requests = [look({"type": "video", "video": source, "fps": 0.7}) for source in sources]
    requests += [
        look({"type": "video_url", "video_url": {"url": ODD_URL, "fps": 0.7}}),
        look({"type": "video_url", "video_url": {"url": ODD_URL}}, mm_processor_kwargs={"fps": 0.7}),
    ]
    expected = digests(rig, watch(ODD))
    for request in requests:
        assert digests(rig, decode_request(encode_request(request, "id", {}).fields, {})) == expected
        assert digests(rig, read_request_body(encode_json(request), {}, is_json=True)) == expected


def test_a_digest_knows_the_shape_and_the_time(rig):
    wide, tall = Image.new("RGB", (32, 16)), Image.new("RGB", (16, 32))
    assert len({*digests(rig, watch(wide, tall, Video([wide, wide])))}) == 3
    slow, fast = (digests(rig, watch(ODD._replace(fps=fps))) for fps in (1, 2))
    assert [a == b for a, b in zip(slow, fast, strict=True)] == [True, False, False]


def test_a_photo_that_exif_turns_is_read_upright(rig):
    (exif := Image.Exif())[0x0112] = 6
    stored = noise(1, 60, 20)
    upright = stored.transpose(Image.Transpose.ROTATE_270)
    assert digests(rig, look(file_of(stored, exif=exif))) == digests(rig, look(upright))


def test_pictures_are_scaled_down_to_the_workers_limits(rig, copy):
    change(copy / "preprocessor_config.json", min_pixels=64, max_pixels=10**8)
    limited = Rig(str(copy), max_image_tokens=300, max_video_tokens=40)
    photo = Image.new("RGB", (800, 600))
    assert grids(limited, photo) == grids(rig, photo, max_pixels=300 * 64) == [(15, 20)]
    assert grids(limited, photo, max_pixels=10**9) == [(15, 20)]
    assert grids(limited, url_part(data_url(photo), detail="low")) == [(13, 18)]
    assert grids(limited, {"type": "image", "image": file_of(photo), "max_pixels": 12 * 64}) == [(3, 4)]
    for videos in [clip(1, 6, 8, 6)], [clip(1, 6, 8, 6), clip(2, 2, 190, 1)]:
        assert 20 < sum(map(math.prod, grids(limited, *videos))) <= 40


@pytest.mark.parametrize("name", GENERATIONS)
def test_the_processors_output_can_be_sent_whole(rigs, name):
    parts = [PARTS[0], "and:", ODD._replace(frames=ODD.frames[:4]), *PARTS[3:]]
    inputs = dict(qwen_inputs(qwen_processor((rig := rigs(name)).checkpoint.folder), parts))
    inputs.pop("video_metadata", None)
    expected = prompt_of(rig, watch(*parts))
    count = int(inputs["image_grid_thw"][0].prod())
    sliced = {"flat": inputs["pixel_values"], "slices": [[0, count], [count, None]]}
    for request in (
        Request(prompt_token_ids=inputs["input_ids"][0].tolist(), mm_inputs=inputs),
        Request(messages=chat(*SLOTS), mm_inputs=inputs | {"pixel_values": sliced}),
    ):
        found = prompt_of(rig, decode_request(encode_request(request, "id", {}).fields, {}))
        assert layout(found) == layout(expected)
        rows = np.concatenate([each.content for each in found[1]])
        np.testing.assert_allclose(rows, patches_of(rig, expected[1]), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({}, "must hold pixel_values or pixel_values_videos"),
        (IMAGE | {"rows": [1]}, "not 'rows'"),
        (IMAGE | {"video_grid_thw": [[1, 2, 2]]}, "both of pixel_values_videos and video_grid_thw"),
        (IMAGE | {"image_grid_thw": [[1, 4, 3]]}, "two multiples of 2"),
        (IMAGE | {"image_grid_thw": [[2, 2, 4]]}, "must have 1 and"),
        (IMAGE | {"image_grid_thw": [[1, 4.0, 4]]}, r"integers with shape \[n, 3\]"),
        (IMAGE | {"image_grid_thw": [[1, 4, 6]]}, "16 patches, but image_grid_thw counts 24"),
        (IMAGE | {"image_grid_thw": [[1, 2**40, 2**40]]}, "--max-image-tokens is 1280"),
        (IMAGE | {"pixel_values": PATCHES[:, 1:]}, r"floats with shape \[n, 96\]"),
        (IMAGE | {"pixel_values": PATCHES * np.nan}, "finite"),
        (IMAGE | {"pixel_values": {"shared": PATCHES, "count": 30}}, "has 480 rows"),
        (IMAGE | VIDEO, "as many runs of 4 of token 386; it has that token 0 times"),
        (VIDEO | {"video_grid_thw": [[10**9, 2, 2]]}, "the limit is 512"),
        (VIDEO | {"second_per_grid_ts": [math.inf]}, "a number above 0"),
        (VIDEO, "as many runs of 2"),  # The prompt has text between the video's two groups.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors_are_refused_with_what_was_expected(rig, inputs, expected):
    with pytest.raises(RequestError, match=f"mm_inputs.*{expected}"):
        prompt_of(rig, Request(prompt_token_ids=[VIDEO_ID, VIDEO_ID, 5] * 2, mm_inputs=inputs))


def video(source, **more):
    return {"type": "video", "video": source, **more}


FILE = file_of(noise(1, 16, 16))


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (look(video([])), r"content\[0\].video must hold a video's frames"),
        (look(video(b"\0\0\0 ftypmp42")), "a video file, a URL or a path is never opened"),
        (look({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}), "a video file"),
        (look(video([FILE, "https://example.invalid/1.png"])), r"video\[1\].*never opened"),
        (look(video([FILE] * 400), video([FILE] * 400)), r"content\[1\].*limit of 768 frames"),
        (look(video("data:video/jpeg;base64," + "," * 10**6)), "limit of 768 frames"),
        (look(video(np.broadcast_to(np.uint8(0), (20, 8000, 8000, 3)))), "past 1073741824 pixels"),
        (look(video([FILE] * 300)), "context limit is 512: its images make 150 images or groups"),
        (look(video([FILE], fps=0)), r"beside messages\[0\].content\[0\].*fps"),
        (look(video([FILE]), mm_processor_kwargs={"do_sample_frames": True}), "every frame is read"),
        (look(FILE, mm_processor_kwargs={"min_pixels": 10**6}), "--max-image-tokens allows 81920"),
        (look(FILE, mm_processor_kwargs={"patch_size": 1}), "may set min_pixels"),
        (look(noise(1, 20, 16), mm_processor_kwargs={"do_resize": False}), "multiples of 8"),
        (look(noise(1, 400, 400), mm_processor_kwargs={"do_resize": False}), "the limit is 81920"),
        (look(noise(1, 201, 1)), "at most 200 times the other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_parts_are_refused_before_any_is_decoded(rig, request_, expected, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match=expected):
        prompt_of(rig, request_)


def test_the_names_of_vision_tokens_stay_text(rigs):
    names, rig = "".join(SPECIAL), rigs("qwen3_vl")
    token_ids, _ = prompt_of(rig, watch(names, clip(1, 2, 2, 2), "<|video", "_pad|>", names))
    assert [token_ids.count(id) for id in (START_ID, IMAGE_ID, VIDEO_ID)] == [1, 0, 4]
    assert rig.frontend.prompts.tokenizer.decode(token_ids).count(names) == 2


def test_images_follow_their_tool_results_when_those_are_reordered(copy):
    one_call = "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>"
    template = copy / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|end|>", one_call))
    calls = [{"id": id, "function": {"name": "zoom", "arguments": "{}"}} for id in "ab"]
    results = [
        chat(noise(1, width, 8))[0] | {"role": "tool", "tool_call_id": id}
        for id, width in (("b", 16), ("a", 8))
    ]
    messages = [*chat("Look"), {"role": "assistant", "tool_calls": calls}, *results]
    assert [each.grid for each in prompt_of(Rig(str(copy)), Request(messages=messages))[1]] == [
        (1, 1),
        (1, 2),
    ]


def test_an_empty_message_is_empty_to_the_template(copy):
    template = copy / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|end|>", "{{ '.' if m.content }}<|end|>"))
    rig, messages = Rig(str(copy)), [*chat(FILE), {"role": "assistant", "content": None}]
    token_ids, _ = prompt_of(rig, Request(messages=messages))
    assert ".<|end|>assistant: <|end|>" in rig.frontend.prompts.tokenizer.decode(token_ids)


def test_the_processors_template_is_used_unless_only_the_tokenizers_has_tools(copy):
    template = copy / "chat_template.jinja"
    change(copy / "chat_template.json", chat_template=template.read_text())
    template.write_text(
        "{{ tools[0].function.name if tools }}{% for m in messages %}{{ '|' + m.content }}{% endfor %}"
    )
    rig, image = Rig(str(copy)), "<|vision_start|><|image_pad|><|vision_end|>"
    for tools, expected in (None, f"user: a{image}<|end|>assistant:"), (TOOLS, f"zoom|a\n{image}"):
        token_ids, _ = prompt_of(rig, look("a", noise(1, 8, 8), tools=tools))
        assert rig.frontend.prompts.tokenizer.decode(token_ids) == expected


def test_both_layouts_of_processor_files_are_read_and_are_in_the_revision(rig, copy):
    own_files = copy / "preprocessor_config.json", copy / "video_preprocessor_config.json"
    images, videos = (json.loads(path.read_text()) for path in own_files)
    for path in own_files:
        path.unlink()
    change(copy / "processor_config.json", image_processor=images, video_processor=videos)
    nested = Rig(str(copy))
    assert digests(nested, watch(*PARTS)) == digests(rig, watch(*PARTS))
    change(copy / "processor_config.json", video_processor=videos | {"max_pixels": 64})
    assert grids(changed := Rig(str(copy)), ODD) == [(1, 1)] * 3
    assert changed.checkpoint.revision != nested.checkpoint.revision


@pytest.mark.parametrize(
    "fault", ["no preprocessor_config.json", "no weights of a vision tower", "patch_size"]
)
def test_a_checkpoint_that_cannot_read_images_serves_text_and_says_why(rig, copy, fault):
    from safetensors.numpy import load_file, save_file

    if fault == "patch_size":
        change(copy / "preprocessor_config.json", patch_size=5)
    elif "weights" in fault:
        tensors = load_file(copy / "model.safetensors")
        save_file({k: v for k, v in tensors.items() if "visual." not in k}, copy / "model.safetensors")
    else:
        (copy / "preprocessor_config.json").unlink()
    text_only, text = Rig(str(copy)), look("Paris", "is")
    assert content(text_only.one(text)) == content(rig.one(text))
    for request in look(FILE), watch(ODD), look("a", mm_inputs=IMAGE):
        with pytest.raises(RequestError, match=f"reads no images, because .*{fault}"):
            text_only.one(request)


def test_language_model_only_reads_no_tower_and_gives_the_same_text(rig):
    text_only, text = Rig(rig.checkpoint.folder, language_model_only=True), look("Paris", "is")
    with mock.patch("tailrace_engine.models.qwen2_vl.Qwen2_5Tower", side_effect=AssertionError):
        core = text_only.core(language_model_only=True)
    assert content(text_only.one(text, core)) == content(rig.one(text))
    for request in look(FILE), Request(prompt_token_ids=[IMAGE_ID] * 4, mm_inputs=IMAGE):
        with pytest.raises(RequestError, match=r"reads no images, because .*--language-model-only"):
            text_only.one(request, core)


def test_questions_about_one_video_share_an_affinity():
    first, again, other = (
        derive_affinity(watch(clip(n, 2, 2, 2), q)) for n, q in zip((1, 1, 2), "aba", strict=True)
    )
    assert first == again != other


def test_the_encoder_cache_counts_entries_of_different_sizes(rig, monkeypatch):
    from tailrace_engine.models.qwen2_vl import Qwen2_5Tower

    encoded, encode = [], Qwen2_5Tower.encode
    monkeypatch.setattr(Qwen2_5Tower, "encode", lambda *args: encoded.append(args[2][1]) or encode(*args))
    core = rig.core(prefix_caching=False, image_cache_bytes=10 * 64 * 4, max_step_tokens=5)
    for tokens in 2, 3, 4, 2, 8, 2, 3, 20, 2:
        rig.one(look(noise(1, 8 * tokens, 8), sampling=greedy(1)), core)
    assert encoded == [2, 3, 4, 8, 3, 20, 2]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", GENERATIONS[1:])
def test_a_longer_video_shares_the_prefix_and_resumes_in_chunks_with_the_same_bits(rigs, name):
    rig, long = rigs(name), clip(1, 8, 5, 3)
    core = rig.core(max_step_tokens=7)
    rig.one(watch(long._replace(frames=long.frames[:6])), core)
    stream = Stream(request := watch(long, "Why?", sampling=greedy(12)))
    assert rig.one(request, core).usage.cached_tokens >= 3 * 15 - 16
    rig.serve([stream], core, steps=5)
    assert stream.progress
    assert not stream.finished
    rig.serve([stream], rig.core(max_step_tokens=11))
    assert content(stream.merged()) == content(rig.one(request))


@pytest.mark.slow
def test_the_gateway_serves_and_counts_images_and_video(rigs, redis_url):
    rig, image = rigs("qwen3_vl"), data_url(PARTS[0])
    messages = chat(url_part(image), {"type": "video_url", "video_url": {"url": ODD_URL, "fps": 0.7}})
    expected = rig.one(watch(PARTS[0], ODD, sampling=Sampling(temperature=0, max_tokens=6)))
    source = {"type": "base64", "media_type": "image/png", "data": image.partition(",")[2]}
    with (
        WorkerProcess(redis_url, rig.checkpoint.folder, device="cpu") as worker,
        GatewayProcess(redis_url, *KEY_FLAGS) as gateway,
        gateway.http() as http,
    ):
        worker.wait_until_ready()
        call = {"model": "default", "messages": messages}
        answer = http.post(CHAT, json=call | {"temperature": 0, "max_tokens": 6}).json()
        assert answer["choices"][0]["message"]["content"] == expected.text
        assert http.post("/tokenize", json=call).json()["tokens"] == prompt_of(rig, watch(PARTS[0], ODD))[0]
        call["messages"] = chat({"type": "image", "source": source})
        counted = http.post("/v1/messages/count_tokens", json=call).json()
        assert counted["input_tokens"] == len(prompt_of(rig, look(PARTS[0]))[0])
