"""A Whisper with a short window and a small vocabulary, for Triton's interpreter."""

from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.loader import Loader
from tailrace_engine.models import whisper

# The interpreter would take minutes over a whole window and vocabulary.
POSITIONS = 20
SIZES = {"d_model": 32, "vocab_size": 64, "max_source_positions": POSITIONS, "max_target_positions": 16}
for side in "encoder", "decoder":
    SIZES |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}


def load(folder, kernels, max_positions):
    return whisper.Whisper(
        Loader(WeightFiles(folder), kernels), whisper.WhisperConfig(**SIZES), max_positions
    )
