"""`mm_inputs`, from transformers' own processor and through the wire format."""

import numpy as np
import pytest

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request
from tailrace.wire.requests import decode_request, encode_request
from tests.support.engines import content
from tests.support.images import TILE_PIXELS, chat, greedy, look, noise, opened, processed

PARTS = [noise(1), "and", noise(2, 90, 20)]
SLOT = {"type": "image"}
TILES = np.ones((5, 3, TILE_PIXELS, TILE_PIXELS), np.float32)
ONE_IMAGE = {"pixel_values": TILES[None], "rows": [2], "cols": [2]}


def assert_same_answer(rig, expected, **fields):
    """The request is served both as it was built and as a worker decodes it."""
    request = Request(**fields, sampling=greedy())
    received = decode_request(encode_request(request, "id", {}).fields, {})
    assert [content(result) for result in rig.run([request, received])] == [content(rig.one(expected))] * 2


def test_the_processors_output_for_a_prompt_can_be_sent_as_it_is(rig, processor):
    inputs = processed(processor, PARTS)
    pixels = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
    assert_same_answer(rig, look(*PARTS), prompt_token_ids=inputs["input_ids"][0].tolist(), mm_inputs=pixels)


def test_batched_images_lose_their_padding(rig, processor):
    inputs = processor.image_processor(
        [[PARTS[0]], [PARTS[2]]], return_row_col_info=True, return_tensors="np"
    )
    assert not inputs["pixel_values"][1, 3:].any()
    batched = {name: {"batched": value} for name, value in inputs.items()}
    assert_same_answer(rig, look(*PARTS), messages=chat(SLOT, "and", SLOT), mm_inputs=batched)


@pytest.mark.parametrize(
    "slices", [[[3, 8], [0.0, 3.0]], [slice(3, None), slice(3)], np.array([[3, 8], [0, 3]])]
)
def test_flat_batched_and_shared_tensors_go_together(rig, processor, slices):
    inputs = {
        "pixel_values": {"flat": processed(processor, PARTS[::-1])["pixel_values"][0], "slices": slices},
        "pixel_attention_mask": {"shared": np.ones((TILE_PIXELS, TILE_PIXELS), bool)},
        "rows": np.array([2, 1]),
        "cols": {"shared": np.array(2)},
    }
    assert_same_answer(rig, look(*PARTS), messages=chat(SLOT, "and", SLOT), mm_inputs=inputs)


def test_items_may_share_their_pixels(rig, processor):
    options = {"do_image_splitting": False}
    tile = processed(processor, PARTS[:1], **options)["pixel_values"][0]
    expected = look(PARTS[0], PARTS[0], mm_processor_kwargs=options)
    inputs = {"pixel_values": {"shared": tile, "count": 2}}
    assert_same_answer(rig, expected, messages=chat(SLOT, SLOT), mm_inputs=inputs)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"input_ids": TILES}, "may hold pixel_values.*not 'input_ids'"),
        ({"pixel_values": None}, "must hold pixel_values"),
        ({"rows": None}, "both of rows and cols"),
        ({"rows": None, "cols": None}, "must give rows and cols"),
        (
            {"pixel_values": TILES[None, :, :, 1:]},
            r"\[tiles, 3, 48, 48\], not float32 with shape \[5, 3, 47, 48",
        ),
        ({"pixel_values": TILES[None].astype(np.uint8)}, "floats with shape"),
        ({"pixel_values": TILES[None] * np.nan}, "finite"),
        ({"pixel_values": TILES[None] * np.float64(1e300)}, "finite"),
        ({"pixel_values": TILES[None] * 0}, "not all zeros"),
        ({"pixel_values": TILES[:0]}, "no items"),
        ({"pixel_values": "cat.png"}, "must be a tensor"),
        ({"pixel_values": {"flat": TILES}}, "must be a tensor"),
        ({"pixel_values": {"flat": TILES, "slices": [[-1, 5]]}}, "must be a tensor"),
        ({"pixel_values": {"flat": TILES, "slices": [[0, 6]]}}, "has 5 rows"),
        ({"pixel_values": {"flat": TILES, "slices": [[0, 5, 2]]}}, "has 5 rows"),
        ({"pixel_values": {"flat": TILES, "slices": [[0, 2], [2, 5]]}}, "same number of items"),
        ({"pixel_values": {"shared": TILES, "count": 10**12}}, "at most 56 tiles"),
        ({"pixel_values": {"shared": TILES}, "rows": [2] * 12, "cols": [2] * 12}, "has 60 tiles"),
        ({"pixel_values": {"shared": TILES}, "rows": [2, 2], "cols": [2, 2]}, "2 images, but messages has 1"),
        ({"pixel_attention_mask": np.ones((1, 5, 4, 4))}, r"shape \[5, 48, 48\]"),
        ({"pixel_attention_mask": {"shared": np.tri(TILE_PIXELS)}}, "all ones"),
        ({"rows": [3]}, r"rows \* cols \+ 1"),
        ({"rows": [-2], "cols": [-2]}, r"rows \* cols \+ 1"),
        ({"rows": ["2"]}, "an integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors_are_refused_with_what_was_expected(rig, change, expected):
    with pytest.raises(RequestError, match=f"mm_inputs.*{expected}"):
        opened(rig, look(SLOT, mm_inputs=ONE_IMAGE | change))


def test_the_prompt_must_have_image_tokens_for_each_tile(rig, processor):
    token_ids = processed(processor, PARTS[:1])["input_ids"][0].tolist()
    first = token_ids.index(processor.image_token_id)
    broken_run = [*token_ids[: first + 1], 5, *token_ids[first + 1 :]]
    for wrong in token_ids * 2, token_ids[first + 1 :], broken_run, [5]:
        with pytest.raises(RequestError, match="5 tiles, so the prompt must have as many runs of 9"):
            opened(rig, Request(prompt_token_ids=wrong, mm_inputs=ONE_IMAGE))


def test_fields_that_would_have_no_effect_are_refused(rig):
    for request, expected in [
        (Request(prompt="a", mm_inputs=ONE_IMAGE), "goes with messages or prompt_token_ids"),
        (Request(task="embed", prompt_token_ids=[5], mm_inputs=ONE_IMAGE), "mm_inputs"),
        (look(noise(1), mm_inputs=ONE_IMAGE), r"no messages\[0\].content\[0\].image"),
        (look(SLOT, mm_inputs=ONE_IMAGE, mm_processor_kwargs={"resample": 0}), "not with mm_inputs"),
    ]:
        with pytest.raises(RequestError, match=expected):
            opened(rig, request)


def test_values_that_would_overflow_in_the_encoder_are_refused_and_never_scored_as_nan(rig, processor):
    inputs = processed(processor, [noise(1)])
    request = Request(
        prompt_token_ids=inputs["input_ids"][0].tolist(),
        mm_inputs={"pixel_values": inputs["pixel_values"].sign() * 3e38},
        sampling=greedy(0, prompt_logprobs=0),
    )
    with pytest.raises(RequestError, match="within 256 of zero"):
        rig.one(request)
