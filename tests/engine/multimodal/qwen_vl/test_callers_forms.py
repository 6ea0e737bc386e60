"""What programs that were written for qwen-vl-utils send, and pictures of real sizes."""

import json
import math
import shutil

import numpy as np
import pytest
from PIL import Image

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request
from tailrace_engine.messages import CoreInfo
from tests.support.engines import Rig
from tests.support.images import file_of, look, noise, prompt_of
from tests.support.qwen_vl import IMAGE_ID, PATCH, TOKEN_PIXELS, clip, watch

FRAMES = clip(1, frames=4, columns=6, rows=4).frames


@pytest.fixture(scope="module")
def rig(qwen_vl):
    return Rig(str(qwen_vl("qwen2_5_vl")))


def video(frames=FRAMES, **more):
    return {"type": "video", "video": frames if hasattr(frames, "shape") else [*map(file_of, frames)], **more}


def digests(rig, *parts, **options):
    return [each.digest for each in prompt_of(rig, look(*parts, mm_processor_kwargs=options))[1]]


def grids(rig, *parts):
    return [each.grid for each in prompt_of(rig, look(*parts))[1]]


def test_fps_may_list_a_rate_for_each_video(rig):
    expected = digests(rig, video(fps=0.5), noise(1), video(fps=4))
    assert digests(rig, video(), noise(1), video(), fps=[0.5, 4], do_sample_frames=False) == expected
    assert digests(rig, noise(1), fps=[]) == digests(rig, noise(1))
    with pytest.raises(RequestError, match="fps lists 2 rates, but messages has 1 videos"):
        digests(rig, video(), fps=[1, 2])


def test_sample_fps_is_the_rate_of_the_frames(rig):
    assert digests(rig, video(sample_fps="1")) == digests(rig, video(fps=1)) != digests(rig, video())


def test_a_part_may_give_its_own_size(rig):
    (exif := Image.Exif())[0x0112] = 6
    size = {"resized_height": 2 * TOKEN_PIXELS + 1, "resized_width": 5 * TOKEN_PIXELS}
    for file in file_of(noise(1)), file_of(noise(1), exif=exif):
        assert grids(rig, {"type": "image", "image": file} | size) == [(2, 5)]
    assert grids(rig, video(**size)) == [(2, 5)] * 2
    assert grids(rig, video(total_pixels=12 * TOKEN_PIXELS**2)) == [(2, 3)] * 2
    with pytest.raises(RequestError, match="resized_height and resized_width go together"):
        grids(rig, video(resized_height=16))


def test_a_tensor_of_frames_may_hold_its_bytes_as_floats(rig):
    pixels = np.stack(FRAMES).transpose(0, 3, 1, 2).copy()
    pixels[0] %= 2  # By itself, this dark frame would pass for one from 0 to 1.
    assert digests(rig, video(pixels.astype(np.float32))) == digests(rig, video(pixels))
    with pytest.raises(RequestError, match="from 0 to 1"):
        digests(rig, video(pixels / 250))


def test_every_frame_is_scaled_as_the_first_is(rig):
    other = noise(2, 50, 31)
    scaled = other.resize(FRAMES[0].size, Image.Resampling.BICUBIC)
    assert digests(rig, video([FRAMES[0], other])) == digests(rig, video([FRAMES[0], scaled]))


def test_later_frames_count_toward_the_limit_on_pixels(qwen_vl):
    limited = Rig(str(qwen_vl("qwen2_5_vl")), max_images=1, max_image_pixels=2000)
    with pytest.raises(RequestError, match="past 2000 pixels"):
        grids(limited, video([noise(1, 8, 8), *FRAMES[:2]]))


@pytest.mark.parametrize(
    ("device", "tower", "limit", "tokens"),
    [
        ("cuda:0", {"depth": 32, "hidden_size": 1280}, None, 16384),
        ("cuda:0", {"depth": 32, "hidden_size": 1280}, 1024, 1024),
        ("cpu", {"depth": 32, "hidden_size": 1280}, None, 1280),
        ("cpu", {"depth": 27, "hidden_size": 1152}, None, 1280),
        ("cpu", {"depth": 24, "hidden_size": 1024}, None, 2048),
        ("cpu", {"depth": 12, "hidden_size": 768}, None, 4096),
    ],
    ids=str,
)
def test_the_limit_on_an_images_tokens_suits_the_device(qwen_vl, tmp_path, device, tower, limit, tokens):
    folder = shutil.copytree(qwen_vl("qwen2_5_vl"), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= tower
    (folder / "config.json").write_text(json.dumps(config))
    prompts = Rig(str(folder), max_image_tokens=limit).frontend.prompts
    info = CoreInfo(device, "any", 2**18, 2**15, 64, 512, block_size=16, kv_blocks=64, swap_blocks=0)

    def lengths(request):
        return [each.length for each in prompts.process(request, info, 1, False)[1]]

    def processed(count):
        patches = np.zeros((4 * count, 6 * PATCH**2), np.float32)
        inputs = {"pixel_values": patches, "image_grid_thw": [[1, 2, 2 * count]]}
        return Request(prompt_token_ids=[IMAGE_ID] * count, mm_inputs=inputs)

    photo = watch(Image.new("RGB", (2048, 2048)), mm_processor_kwargs={"max_pixels": 10**8})
    assert lengths(photo) == [math.isqrt(tokens) ** 2]
    assert lengths(processed(tokens)) == [tokens]
    with pytest.raises(RequestError, match=f"--max-image-tokens is {tokens}"):
        lengths(processed(tokens + 1))
