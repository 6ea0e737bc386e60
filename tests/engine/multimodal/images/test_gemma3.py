"""Gemma 3's tokens and pixels, against transformers' processor."""

import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import AutoProcessor

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request
from tailrace_engine.checkpoint.vision.families import read_vision_settings
from tests.support.engines import Rig
from tests.support.gemma3_vision import IMAGE_ID, IMAGE_PIXELS, SPECIAL, START_ID, save_random_gemma3
from tests.support.images import chat, data_url, look, noise, processed, prompt_of, url_part

CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
PARTS = [noise(2, 33, 35), " and\n", noise(1, 101, 30), noise(3, 25, 170), "?"]
SLOTS = chat(*(part if isinstance(part, str) else {"type": "image"} for part in PARTS))
TILE = np.ones((1, 3, IMAGE_PIXELS, IMAGE_PIXELS), np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As in Gemma's vocabulary, a template's line break and an image's two make one token."""
    processor = AutoProcessor.from_pretrained(folder := save_random_gemma3(tmp_path_factory.mktemp("gemma")))
    processor.tokenizer.add_tokens([AddedToken("\n\n\n", normalized=False)])
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def rig(folder):
    return Rig(folder, max_images=4)


@pytest.fixture(scope="module")
def processor(folder):
    return AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, 3),
        (CROPS, 10),
        (CROPS | {"pan_and_scan_max_num_crops": 6, "pan_and_scan_min_ratio_to_activate": 4.0}, 9),
        ({"do_pan_and_scan": True, "resample": 3}, 3),
    ],
)
def test_tokens_and_pixels_are_those_of_transformers(rig, processor, options, tiles):
    expected = processed(processor, PARTS, **options)
    token_ids, placeholders = prompt_of(rig, look(*PARTS, mm_processor_kwargs=options))
    assert token_ids == expected["input_ids"][0].tolist()
    assert processor.tokenizer.convert_tokens_to_ids("\n\n\n") in token_ids
    levels = read_vision_settings(rig.checkpoint).image_processor.levels()
    pixels = [levels[np.arange(3)[:, None, None], each.content] for each in placeholders]
    np.testing.assert_array_equal(pixels, expected["pixel_values"])
    assert [each.bidirectional for each in placeholders] == [True] * tiles


def test_low_detail_makes_no_crops(rig):
    parts = (url_part(data_url(PARTS[2]), detail=detail) for detail in ("low", "high"))
    assert len(prompt_of(rig, look(*parts, mm_processor_kwargs=CROPS))[1]) == 1 + 4


def test_the_processors_output_can_be_sent_whole(rig, processor):
    inputs = dict(processed(processor, PARTS, **CROPS))
    token_ids, expected = prompt_of(rig, look(*PARTS, mm_processor_kwargs=CROPS))
    for request in (
        Request(prompt_token_ids=token_ids, mm_inputs=inputs),
        Request(messages=SLOTS, mm_inputs=inputs | {"num_crops": [0, 3, 4]}),
    ):
        found, placeholders = prompt_of(rig, request)
        assert (found, [each.start for each in placeholders]) == (token_ids, [e.start for e in expected])
        np.testing.assert_array_equal([each.content for each in placeholders], inputs["pixel_values"])


def test_the_names_of_image_tokens_stay_text(rig):
    names = "".join(SPECIAL.values())
    for request, images in (look(names), 0), (look(names, noise(1), names), 1):
        token_ids, _ = prompt_of(rig, request)
        assert (token_ids.count(START_ID), token_ids.count(IMAGE_ID)) == (images, 9 * images)
        assert rig.frontend.prompts.tokenizer.decode(token_ids).count(names) == 1 + images


def test_a_template_that_trims_parts_keeps_the_line_break_before_the_tools(rig):
    tools = [{"type": "function", "function": {"name": "zoom", "parameters": {}}}]
    token_ids, _ = prompt_of(rig, look(noise(1), "Look", tools=tools, tool_choice="required"))
    assert "Look\n\nTools: " in rig.frontend.prompts.tokenizer.decode(token_ids)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (look({"type": "video", "video": [b""]}), r"content\[0\]: this model reads no video"),
        (look(noise(1), mm_processor_kwargs={"size": 1}), "may set do_pan_and_scan.*unknown field `size`"),
        (
            look(noise(1, 900, 20), mm_processor_kwargs=CROPS | {"pan_and_scan_max_num_crops": 30}),
            "31 images and crops of them; the limit is 20",
        ),
        (Request(messages=SLOTS, mm_inputs={"pixel_values": TILE}), "has 1 images, but messages has 3"),
        (Request(messages=SLOTS, mm_inputs={"pixel_values": TILE, "num_crops": [1]}), "make 1 tiles"),
        (Request(messages=SLOTS, mm_inputs={"pixel_values": TILE[..., 1:]}), r"shape \[n, 3, 48, 48\]"),
        (Request(messages=SLOTS, mm_inputs={"pixel_values": {"shared": TILE, "count": 21}}), "at most 20"),
    ],
)
def test_refusals_name_their_cause(rig, request_, expected):
    with pytest.raises(RequestError, match=expected):
        prompt_of(rig, request_)
