import numpy as np
import pytest
import torch
import transformers

from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.messages import CoreRequest, EncoderInput, SamplingParams
from tailrace_engine.models import whisper
from tailrace_engine.multimodal.speech.logit_rules import SpeechRules
from tailrace_engine.runner.startup import start_runner
from tailrace_engine.startup import start_core
from tests.support.audio import noise
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.small_whisper import POSITIONS, SIZES, load

RULES = SpeechRules(
    suppressed=(5,), suppressed_first=(6,), end=50, first_timestamp=54, latest_start=3, timestamps=True
)


def sampled(folder, kernels, windows, **options):
    checkpoint = Checkpoint("whisper", "", str(folder))
    config = EngineConfig(
        device=DEVICE.type,
        kernels=kernels,
        dtype="float32",
        max_seqs=2,
        preemption="recompute",
        run_ahead=True,
        **options,
    )
    core = start_core(checkpoint, config, start_runner(checkpoint, config, load))
    params = SamplingParams(max_tokens=3, logprobs=0)
    for key, samples in enumerate(windows):
        sound = EncoderInput(bytes([key]), samples)
        request = CoreRequest(
            key=key, prompt_token_ids=[51, 52], params=params, outputs={0: []}, encoder_input=sound
        )
        request.attach(RULES)
        core.add(request)
    updates = []
    while core.has_work:
        updates += core.step().updates
    return [u.token_id for u in updates], [u.logprobs.logprobs[0] for u in updates]


@pytest.mark.slow
@quiet_interpreter
def test_two_windows_in_a_batch_agree_with_the_reference_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(whisper, "_WINDOW_SAMPLES", 320 * POSITIONS)
    torch.manual_seed(0)
    special = {f"{name}_token_id": 50 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**SIZES, **special, init_std=0.3, begin_suppress_tokens=None)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    windows = noise(1)[:6000], noise(1, 2)[:900]
    tokens, logprobs = sampled(tmp_path, "triton", windows)
    expected_tokens, expected_logprobs = sampled(tmp_path, "reference", windows)
    assert tokens == expected_tokens
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-3)
    assert logprobs[0] != logprobs[1]
    padded_tokens, padded_logprobs = sampled(tmp_path, "reference", windows, cuda_graphs=True)
    assert padded_tokens == expected_tokens
    np.testing.assert_allclose(padded_logprobs, expected_logprobs, atol=1e-3)
