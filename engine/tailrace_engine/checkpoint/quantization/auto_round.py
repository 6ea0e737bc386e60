"""auto-round's own config, over the tensors of GPTQ, AWQ or compressed-tensors' 4-bit floats."""

import re
from typing import Any

import msgspec

from tailrace_engine.checkpoint.quantization.awq import Awq
from tailrace_engine.checkpoint.quantization.fp4 import Mxfp4, Nvfp4
from tailrace_engine.checkpoint.quantization.gptq import Gptq, check_integers
from tailrace_engine.checkpoint.quantization.scheme import Quantization, Scheme, StoredWeight


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    data_type: str = "int"
    packing_format: str = "auto_round:auto_gptq"
    rotation_config: Any = None
    hadamard_config: Any = None
    transform_config: Any = None

    def scheme(self) -> Scheme | None:
        if self.bits >= 16:
            return None
        if self.rotation_config or self.hadamard_config or self.transform_config:
            raise ValueError("it needs rotations")
        sizes = self.bits, self.group_size
        match self.data_type, self.packing_format.removeprefix("auto_round").removeprefix(":"):
            case "int", "auto_gptq" | "gptq" | "gptqmodel" | "" as packing:
                check_integers(self.bits, self.group_size, (4, 8))
                return Gptq(self.bits, self.group_size, self.sym, packing in ("auto_gptq", "gptq"))
            case "int", "auto_awq" | "awq":
                check_integers(self.bits, self.group_size, (4,))
                return Awq(self.group_size)
            case kind, "llm_compressor" if kind.startswith("mx_fp") and sizes == (4, 32):
                return Mxfp4()
            case kind, "llm_compressor" if kind.startswith("nv_fp") and sizes == (4, 16):
                return Nvfp4(has_divisor=True)
        raise ValueError(f"it has {self.bits}-bit {self.data_type} weights packed as {self.packing_format!r}")


def read_config(found: dict[str, Any]) -> Quantization:
    """`extra_config` overrides the settings of the modules that it names, exactly or by a pattern."""

    def scheme(changes: dict[str, Any]) -> Scheme | None:
        given = older | found | {key: value for key, value in changes.items() if value is not None}
        return msgspec.convert(given, _Settings).scheme()

    older = {"packing_format": found["backend"]} if "backend" in found else {}
    extra = msgspec.convert(found.get("extra_config") or {}, dict[str, dict[str, Any]])
    usual, schemes = scheme({}), {name: scheme(changes) for name, changes in extra.items()}
    # A plain name must match a module's end, or `layers.1.mlp.gate` would claim `layers.1.mlp.gate_proj`.
    patterns = {name: re.compile(name) for name in extra if not re.fullmatch(r"[\w.]+", name)}

    def scheme_of(weight: StoredWeight) -> Scheme | None:
        words = weight.module.split(".")
        ends = (".".join(words[start:]) for start in range(len(words)))
        matching = (name for name, pattern in patterns.items() if pattern.search(weight.module))
        name = next((end for end in ends if end in schemes), None) or next(matching, None)
        return usual if name is None else schemes[name]

    return Quantization(scheme_of, kv_cache="fp8" if found.get("static_kv_dtype") else None)
