"""GPT-2: learned positions, and pre-norm layers of multi-head attention and a GELU MLP."""

from dataclasses import replace

from torch import Tensor

from tailrace_engine.checkpoint.model_config import Epsilon, Settings
from tailrace_engine.layers.attention import Attention
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.embedding import Embedding
from tailrace_engine.layers.linear import GELUS, GeluMLP, QKVParallelLinear, RowParallelLinear
from tailrace_engine.layers.loader import Loader
from tailrace_engine.layers.norm import LayerNorm
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.decoder_config import DecoderConfig, require


class Gpt2Config(DecoderConfig, frozen=True, kw_only=True):
    mlp_matrices = 2

    layer_norm_epsilon: Epsilon = 1e-5
    activation_function: str = "gelu_new"

    @classmethod
    def translate(cls, settings: Settings) -> Settings:
        require(
            settings,
            activation_function=("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
            scale_attn_weights=(True,),
            scale_attn_by_inverse_layer_idx=(False,),
            add_cross_attention=(False,),
        )
        hidden = settings.get("n_embd", 768)
        renamed = {
            "hidden_size": hidden,
            "intermediate_size": settings.get("n_inner") or 4 * hidden,
            "num_hidden_layers": settings.get("n_layer", 12),
            "num_attention_heads": settings.get("n_head", 12),
            "max_position_embeddings": settings.get("n_positions", 1024),
        }
        ignored = {"num_key_value_heads": None, "head_dim": None}
        return {"vocab_size": 50257, "tie_word_embeddings": True} | settings | renamed | ignored


class Gpt2Layer:
    def __init__(self, loader: Loader, config: Gpt2Config) -> None:
        hidden, heads, gelu = config.hidden_size, config.heads, GELUS[config.activation_function]
        self.attention_norm = LayerNorm(loader, "ln_1", hidden, config.layer_norm_epsilon)
        self.mlp_norm = LayerNorm(loader, "ln_2", hidden, config.layer_norm_epsilon)
        self.qkv = QKVParallelLinear(loader, "attn.c_attn", hidden, heads, bias=True)
        self.attention = Attention(loader, heads)
        self.out = RowParallelLinear(loader, "attn.c_proj", heads.width, hidden, bias=True)
        self.mlp = GeluMLP(loader, ("mlp.c_fc", "mlp.c_proj"), hidden, config.intermediate_size, gelu)

    def attend(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv.forward(self.attention_norm.add_forward(x, residual), context)
        return self.attention.forward(qkv, context)

    def feed_forward(self, x: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        x = self.out.forward(x, context)
        return self.mlp.forward(self.mlp_norm.add_forward(x, residual), context)


class Gpt2(Decoder):
    config_class = Gpt2Config
    body_name, embedding_name = "transformer", "wte"

    def build(self, loader: Loader, config: Gpt2Config) -> None:
        self.positions = Embedding(loader, "wpe", config.max_position_embeddings, config.hidden_size)
        self.final_norm = LayerNorm(loader, "ln_f", config.hidden_size, config.layer_norm_epsilon)
        self.build_layers(replace(loader, transposed=True), "h", lambda at, _: Gpt2Layer(at, config))

    def embed(self, token_ids: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The positions' embeddings start the residual, so the first norm adds the two."""
        positions = context.batches[0].positions
        return self.embed_tokens.forward(token_ids, context), self.positions.forward(positions)
