"""The forms that an image comes in, and what is refused."""

import base64
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from tailrace.wire.errors import RequestError
from tailrace_engine.multimodal.images.image_input import ImageInput
from tests.support.engines import Rig
from tests.support.images import TILE_TOKENS, data_url, file_of, look, noise, opened, url_part

IMAGE = noise(1)
PIXELS = np.asarray(IMAGE)
GREY = np.asarray(IMAGE.convert("L"))
PNG = file_of(IMAGE)


def shown(source):
    return np.asarray(ImageInput(source, "image", 10**6).decode())


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_every_form_of_an_image_gives_the_same_pixels():
    forms = [
        PNG,
        np.frombuffer(PNG, np.uint8),
        data_url(IMAGE),
        "DATA:image/jpeg;name=wrong.jpg;BASE64," + base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        file_of(IMAGE, "BMP"),
        file_of(IMAGE, "WEBP", lossless=True),
        file_of(IMAGE, save_all=True, append_images=[noise(2)]),
        file_of(IMAGE, exif=b"Exif\0\0not TIFF"),
        PIXELS,
        PIXELS.transpose(2, 0, 1),
        (PIXELS / 255).astype(np.float16),
        torch.tensor(PIXELS).permute(2, 0, 1) / 255,
        np.asarray(IMAGE.convert("RGBA")),
    ]
    assert [number for number, form in enumerate(forms) if not np.array_equal(shown(form), PIXELS)] == []


def test_grey_has_its_levels_in_8_bits_and_in_16():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    for form in GREY, GREY[:, :, None], GREY[None], file_of(Image.fromarray(GREY)), file_of(deep):
        assert np.array_equal(shown(form), np.dstack([GREY] * 3))


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation_is_applied(kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = shown(file_of(IMAGE, kind))
    assert np.array_equal(shown(file_of(IMAGE, kind, exif=exif)), np.rot90(stored, turns))


def test_colours_are_what_a_viewer_shows_on_white():
    def plain(mode, colour):
        return Image.new(mode, (8, 8), colour)

    palette = plain("P", 1)
    palette.putpalette([0, 0, 0, 10, 200, 30])
    cases = [
        (file_of(plain("RGBA", (0, 0, 0, 0))), (255, 255, 255)),
        (file_of(plain("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (file_of(plain("LA", (0, 0))), (255, 255, 255)),
        (file_of(plain("I;16", 300), transparency=300), (255, 255, 255)),
        (file_of(plain("1", 1)), (255, 255, 255)),
        (file_of(palette), (10, 200, 30)),
        (file_of(palette, transparency=1), (255, 255, 255)),
        (file_of(palette, "GIF", save_all=True, append_images=[plain("RGB", "blue")]), (10, 200, 30)),
        (file_of(plain("CMYK", (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (base64.b64encode(file_of(plain("L", 80), "JPEG", progressive=True)).decode(), (80, 80, 80)),
    ]
    assert [tuple(shown(file)[4, 4]) for file, _ in cases] == [colour for _, colour in cases]


def test_the_pixel_limit_and_the_context_are_checked_before_any_image_is_decoded(rig, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    for size in (2001, 2000), (10_000, 10_000), (60_000, 60_000), (70_000, 1):
        with pytest.raises(RequestError, match=r"content\[1\].*limit is 4000000") as caught:
            opened(rig, look(PNG, png_claiming(*size)))
        assert caught.value.code == "too_large"
    for options in {"size": {"longest_edge": 2000}}, {"do_resize": False}:
        with pytest.raises(RequestError, match="context limit is 512: its images make 1765 tiles"):
            opened(rig, look(png_claiming(2000, 2000), mm_processor_kwargs=options))


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (url_part("https://example.invalid/cat.png"), "never opened"),
        (url_part("file:///cat.png"), "never opened"),
        ({"type": "image", "image": "/photos/cats"}, "never opened"),
        ({"type": "image", "path": "cat.png"}, "never opened"),
        ({"type": "image", "url": "https://example.invalid/cat.png"}, "never opened"),
        (url_part("data:image/png;base64,é"), "base64 is not valid"),
        (url_part(None), "a data URL"),
        (url_part(data_url(IMAGE), detail="most"), "auto, low or high"),
        ({"type": "image"}, "missing"),
        (7, "bytes, a data URL or a tensor, not int"),
        (b"", "JPEG, PNG"),
        (b"<svg/>", "JPEG, PNG"),
        (file_of(IMAGE, "TIFF"), "JPEG, PNG"),
        (file_of(IMAGE, "EPS"), "JPEG, PNG"),
        *[
            (file_of(IMAGE, kind)[:-600], "whole image file")
            for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP")
        ],
        (PIXELS[:, :, :2], r"1, 3 or 4 channels, not uint8 with shape \[50, 70, 2\]"),
        (PIXELS[None], "1, 3 or 4 channels"),
        (PIXELS[:0], "1, 3 or 4 channels"),
        (PIXELS.astype(np.int32), "uint8, or floats from 0 to 1"),
        (PIXELS.astype(np.float32), "from 0 to 1, not from 0 to 255"),
        (PIXELS * np.nan, "finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_place_and_what_was_expected(rig, part, expected):
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\].*" + expected) as caught:
        opened(rig, look("Look", part))
    assert caught.value.code == "invalid_request"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"image_mean": 0}, "unknown field `image_mean`"),
        ({"size": {"longest_edge": 10**6}}, "<= 4096"),
        ({"size": {"longest_edge": 0}}, ">= 1"),
        ({"size": {"height": 9, "width": 9}}, "unknown field `height`"),
        ({"resample": 6}, "<= 5"),
        ({"do_resize": "no"}, "bool"),
    ],
)
def test_processor_options_are_a_bounded_list(rig, options, expected):
    with pytest.raises(RequestError, match=f"mm_processor_kwargs may set do_image_splitting.*{expected}"):
        opened(rig, look(IMAGE, mm_processor_kwargs=options))


def test_the_thinnest_images_and_sizes_are_served(rig):
    for size in (1, 1), (65535, 1), (1, 49), (1, 65535):
        for edge in 1, 49, 96:
            request = look(Image.new("RGB", size), mm_processor_kwargs={"size": {"longest_edge": edge}})
            assert opened(rig, request).placeholders


def test_too_many_images_are_refused(rig):
    with pytest.raises(RequestError, match="17 images; the limit is 16"):
        opened(rig, look(*[PNG] * 17))


def test_low_detail_makes_one_tile_of_its_own_image_only(rig):
    request = look(url_part(data_url(IMAGE), detail="low"), url_part(data_url(IMAGE), detail="high"))
    assert len(opened(rig, request).placeholders) == 1 + 5


def test_an_image_token_in_a_users_text_stays_text(rig, processor):
    request = opened(rig, look("Is <image> in SVG? <ima", "ge>", IMAGE, "<image>"))
    assert request.prompt_token_ids.count(processor.image_token_id) == 5 * TILE_TOKENS
    text = processor.decode(request.prompt_token_ids)
    assert text.startswith("<s>user: Is <image> in SVG? <image><fake_token_around_image><row_1_col_1>")
    assert text.endswith("<fake_token_around_image><image><|end|>assistant:")


def test_a_special_token_in_the_text_beside_an_image_stays_text(rig, processor):
    token_ids = opened(rig, look("a<|end|>b<|e", "nd|>", IMAGE, "<fake_token_around_image>")).prompt_token_ids
    plain = opened(rig, look("a", IMAGE)).prompt_token_ids
    special = set(processor.tokenizer.added_tokens_decoder)
    assert [each for each in token_ids if each in special] == [each for each in plain if each in special]
    assert processor.decode(token_ids).startswith("<s>user: a<|end|>b<|end|><fake")


def test_plain_text_content_reaches_a_template_that_takes_only_parts(rig):
    request = look(messages=[{"role": "user", "content": "Hello"}])
    assert opened(rig, request).prompt_token_ids == opened(rig, look("Hello")).prompt_token_ids


def test_a_text_model_refuses_images(tiny_model):
    rig = Rig(tiny_model)
    for request in look(IMAGE), look("Hello", mm_inputs={}):
        with pytest.raises(RequestError, match="this model reads no images") as caught:
            opened(rig, request)
        assert caught.value.code == "unsupported"
