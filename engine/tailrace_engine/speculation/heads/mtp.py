"""A checkpoint's own multi-token prediction (MTP) layer, as Qwen3.5, Qwen3-Next and DeepSeek-V3 store it.

It reads the target's states after the final norm, and its own output has been through a like norm. Published
checkpoints have one such layer, which drafts at every depth. Any later ones are not read.
"""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.linear import ColumnParallelLinear, Linear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import RMSNorm
from tailrace_engine.layers.rotary import RotaryEmbedding
from tailrace_engine.models.decoder import DecoderLayer
from tailrace_engine.models.decoder_config import DecoderConfig
from tailrace_engine.models.deepseek_v3 import DeepseekV3Config, DeepseekV3Layer
from tailrace_engine.models.hybrid import HybridLayer
from tailrace_engine.models.qwen3_5 import GatedAttention, Qwen3_5, Qwen3_5Config
from tailrace_engine.speculation.heads.head import DraftHead, side_by_side


@dataclass
class _MtpLayer:
    """Projects a normalized embedding and state to one input, for a layer like the target's own."""

    norms: RMSNorm
    projection: Linear
    layer: DecoderLayer

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.layer.attend(self.projection.forward(self.norms.forward(x), context), residual, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        return self.layer.feed_forward(x, residual, context)


class QwenMtp(DraftHead):
    target: Qwen3_5

    def build(self, loader: Loader, config: Qwen3_5Config) -> None:
        hidden, at = config.hidden_size, loader.at("layers.0")

        def norm(within: Loader, name: str) -> RMSNorm:
            return RMSNorm(within, name, hidden, config.rms_norm_eps, zero_centered=True)

        rope, device = config.rope_parameters, loader.kernels.device
        rotary = RotaryEmbedding(rope, config.heads.size, self.context_limit, device)
        layer = HybridLayer(
            norm(at, "input_layernorm"),
            GatedAttention(at.at("self_attn"), config, rotary),
            norm(at, "post_attention_layernorm"),
            self.target.build_mlp(at.at("mlp"), config, 0),
        )
        norms = side_by_side(norm(loader, "pre_fc_norm_embedding"), norm(loader, "pre_fc_norm_hidden"))
        self.layers.append(_MtpLayer(norms, ColumnParallelLinear(loader, "fc", 2 * hidden, hidden), layer))
        self.final_norm, self.mrope = norm(loader, "norm"), self.target.mrope
        loader.finish()
        loader.files.refuse_unused((at.prefix,))


class DeepseekMtp(DraftHead):
    def build(self, loader: Loader, config: DeepseekV3Config) -> None:
        hidden, rope, device = config.hidden_size, config.rope_parameters, loader.kernels.device
        embedding_norm, state_norm, self.final_norm = (
            RMSNorm(loader, name, hidden, config.rms_norm_eps)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        rotary = RotaryEmbedding(rope, config.qk_rope_head_dim, self.context_limit, device)
        layer = DeepseekV3Layer(loader, config, rotary, config.num_hidden_layers)
        projection = ColumnParallelLinear(loader, "eh_proj", 2 * hidden, hidden)
        self.layers.append(_MtpLayer(side_by_side(embedding_norm, state_norm), projection, layer))
        loader.finish()
        loader.files.refuse_unused((loader.prefix,))


def find_mtp(folder: Path, config: DecoderConfig | None) -> tuple[type[DraftHead], WeightFiles, str]:
    """The head's class, its tensors, and the prefix of their names."""
    if not isinstance(config, Qwen3_5Config | DeepseekV3Config):
        raise TailraceError(
            "--mtp-speculation reads the MTP layers of Qwen3.5, Qwen3-Next and DeepSeek-V3, and the model is "
            "none of these: leave it out, or give an EAGLE-3 head to --draft-model"
        )
    # Some quantizers leave the model in one file, and copy the MTP layer to a second that an index names.
    files = WeightFiles(folder, prefer_index=True)
    kind: type[DraftHead]
    if isinstance(config, Qwen3_5Config):
        kind, prefix, mark = QwenMtp, "mtp.", "fc.weight"
    else:
        kind, prefix, mark = DeepseekMtp, f"model.layers.{config.num_hidden_layers}.", "eh_proj.weight"
        copies = f"{prefix}embed_tokens.", f"{prefix}shared_head.head."  # These repeat the target's tensors.
        files.skip(lambda name: name.startswith(copies))
    if prefix + mark not in files.unread:
        raise TailraceError(
            f"--mtp-speculation needs the model's MTP layer, and the checkpoint in {folder} has no "
            f"{prefix}{mark}: leave it out, or use a checkpoint that was saved with that layer"
        )
    return kind, files, prefix
