"""Small configs of the newer families, by a name that starts with their `model_type`."""

import pytest

from tests.support.checkpoints import save_random_decoder
from tests.support.families import experts, gemmas, hybrids

FAMILIES = experts.CONFIGS | gemmas.CONFIGS | hybrids.CONFIGS

# Every family as a test's parameter. The quick run takes one for each kind of state.
QUICK = "qwen3_5_moe_text", "deepseek_v3", "gpt_oss"
EACH_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]


def save_family(folder, name, **changes):
    folder = save_random_decoder(folder, name.split()[0], **FAMILIES[name] | changes)
    return hybrids.lengthen_memory(folder) if name in hybrids.CONFIGS else folder
