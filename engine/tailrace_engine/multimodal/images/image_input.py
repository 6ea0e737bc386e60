"""Decodes an image into upright RGB pixels, with any transparency on white."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.tensors import as_numpy
from tailrace_engine.frontend.errors import invalid, too_large
from tailrace_engine.multimodal.data_url import decode_data_url

# Each of Pillow's other formats is one more parser for a stranger's bytes, and some start programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_SIDE = 65535  # A resize takes memory in proportion to the longer side, however short the other is.

_CHANNELS = (1, 3, 4)


class ImageInput:
    """An image whose size has been checked from its header alone. `field` names it in errors."""

    def __init__(self, source: object, field: str, max_pixels: int) -> None:
        self._field, self._max_pixels = field, max_pixels
        self._source: Image.Image | np.ndarray
        if isinstance(source, str):
            source = decode_data_url(
                source, f"{field} must hold the image itself, as data:image/png;base64,..."
            )
        source = as_numpy(source)
        if isinstance(source, np.ndarray) and (source.ndim != 1 or source.dtype != np.uint8):
            self._source = _channels_last(source, field)
            self.height, self.width = self._source.shape[:2]
        elif isinstance(source, bytes | bytearray | memoryview | np.ndarray):
            with self._reading():
                self._source = Image.open(io.BytesIO(bytes(source)), formats=FORMATS)
            self.width, self.height = self._source.size
        else:
            raise invalid(
                f"{field} must be an image file's bytes, a data URL or a tensor, not {type(source).__name__}"
            )
        if self.width * self.height > max_pixels or max(self.width, self.height) > MAX_SIDE:
            raise self._too_large(f"is {self.width} x {self.height} pixels")

    def decode(self) -> Image.Image:
        """This can be called only once. An animation gives its first frame."""
        source = self._source
        del self._source  # Otherwise a request would hold all its images at full size at once.
        if isinstance(source, np.ndarray):
            return _on_white(Image.fromarray(_as_bytes(source, self._field)))
        with self._reading():
            source.load()
            with contextlib.suppress(Exception):  # An image with damaged EXIF data is still usable.
                ImageOps.exif_transpose(source, in_place=True)
            return _on_white(source)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._too_large(f"has over {Image.MAX_IMAGE_PIXELS} pixels") from None
        except UnidentifiedImageError:
            raise invalid(f"{self._field} must be a whole image file, one of {', '.join(FORMATS)}") from None
        except Exception as error:  # Each of Pillow's decoders raises its own types.
            raise invalid(
                f"{self._field} must be a whole image file, but is damaged: {excerpt(str(error), 120)}"
            ) from None

    def _too_large(self, finding: str) -> RequestError:
        return too_large(
            f"{self._field} {finding}; the limit is {self._max_pixels} in all, and {MAX_SIDE} on a side"
        )


def _channels_last(pixels: np.ndarray, field: str) -> np.ndarray:
    """Returns `[height, width]` or `[height, width, channels]`. An ambiguous shape is channels-last."""
    found = f"{pixels.dtype} with shape {list(pixels.shape)}"
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    has_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if not has_shape or not pixels.size or not (pixels.dtype == np.uint8 or pixels.dtype.kind == "f"):
        raise invalid(
            f"{field} must be uint8, or floats from 0 to 1, with shape [height, width, channels] or "
            f"[channels, height, width] and 1, 3 or 4 channels, not {found}"
        )
    return pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels


def _as_bytes(pixels: np.ndarray, field: str) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 1:
        raise invalid(f"{field} must have finite values from 0 to 1, not from {low:g} to {high:g}")
    return np.asarray(np.rint(np.multiply(pixels, 255, dtype=np.float32)), np.uint8)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page
