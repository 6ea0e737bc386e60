"""Small random encoders and classifiers, and transformers' hidden states for them."""

import numpy as np
import torch
import transformers

from tailrace.wire.messages import Pooling, Request
from tests.support.checkpoints import EOS, TRAINING_TEXT, VOCABULARY, save_tokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*TRAINING_TEXT, "a", "The fox </s> is quick.", "Water flows. " * 9]
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 130}


def save_random(folder, architecture, **config):
    """`architecture` names a class of transformers."""
    kind = getattr(transformers, architecture)
    inner = "hidden_dim" if architecture.startswith("DistilBert") else "intermediate_size"
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.15, "pad_token_id": EOS, inner: 96}
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | settings | config)).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def pool(rig, core=None, pooling=None, **fields):
    result = rig.one(Request(pooling=Pooling(**pooling or {}), **fields), core)
    assert result.error is None
    assert result.pooled.dtype == np.float32
    return result


def states_of(model, token_ids, **more):
    return model.base_model(torch.tensor([token_ids]), **more).last_hidden_state[0].numpy()


def assert_close(found, expected):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def random_inputs(count, longest):
    generator = np.random.default_rng(0)
    return [generator.integers(3, VOCABULARY, n).tolist() for n in generator.integers(1, longest, count)]
