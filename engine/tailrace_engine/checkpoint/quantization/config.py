"""Finds a checkpoint's quantization settings, and the format that reads them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import read_json
from tailrace_engine.checkpoint.quantization import auto_round, awq, compressed_tensors, fp8, gptq, modelopt
from tailrace_engine.checkpoint.quantization.fp4 import Mxfp4Blocks
from tailrace_engine.checkpoint.quantization.scheme import Quantization

_METHODS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "auto-round": auto_round.read_config,
    "awq": awq.read_config,
    "compressed-tensors": compressed_tensors.read_config,
    "fp8": fp8.read_config,
    "gptq": gptq.read_config,
    "modelopt": modelopt.read_config,
    "mxfp4": lambda _: Quantization(lambda _: Mxfp4Blocks(), (32,)),
}
# Some tools write a file of their own, which need not name its method.
_SEPARATE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read_quantization(folder: Path) -> Quantization | None:
    """Raises TailraceError for what would not be served correctly."""
    source = "the quantization_config in config.json"
    inline = _inline(read_json(folder / "config.json", dict))
    try:
        found = msgspec.convert(inline or {}, dict[str, Any])
        if "quant_algo" in found:
            found = {"quant_method": "modelopt"} | found
        for name, usual in _SEPARATE_FILES.items():
            if found.get("quant_method", usual) == usual and (separate := read_json(folder / name, dict)):
                source = f"{source}, with {name}" if found else name
                found = {"quant_method": usual} | _merged(found, separate)
                break
        if not found:
            return None
        if (method := str(found.get("quant_method"))) not in _METHODS:
            raise ValueError(f"its quant_method is {found.get('quant_method')!r}")
        return _METHODS[method](found)
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError, re.error) as error:
        raise TailraceError(
            f"cannot serve {source}: {excerpt(str(error), 200)}; use a checkpoint that is not quantized, or "
            "4-bit AWQ, 4-bit or 8-bit GPTQ or compressed-tensors, FP8, MXFP4 or NVFP4"
        ) from error


def _inline(settings: dict[str, Any]) -> Any:
    found = settings.get("quantization_config") or settings.get("compression_config")  # the older name
    text = settings.get("text_config")
    return found or (_inline(text) if isinstance(text, dict) else None)


def _merged(inline: dict[str, Any], separate: dict[str, Any]) -> dict[str, Any]:
    """Some tools read one and some the other, so they must agree on what the stored codes mean."""
    for key in "bits", "group_size", "checkpoint_format", "format":
        if key in inline and key in separate and inline[key] != separate[key]:
            raise ValueError(f"they give {key} as {inline[key]!r} and {separate[key]!r}")
    return separate | inline
