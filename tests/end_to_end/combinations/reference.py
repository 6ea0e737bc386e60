"""Checks a result on its own terms, with transformers and PEFT as the reference."""

from contextlib import nullcontext

import regex
import torch

from tests.end_to_end.combinations.requests import (
    GRAMMARS,
    LEAST_TOKENS,
    MOST_TOKENS,
    STOP_STRINGS,
    TOP_LOGPROBS,
)
from tests.support.checkpoints import EOS

TOLERANCE = {"atol": 5e-4, "rtol": 0}


class Reference:
    def __init__(self, peft_model, tokenizer):
        self._model, self._tokenizer = peft_model, tokenizer

    def check(self, case, request, result):
        sampling, prompt = request.sampling, self._prompt_token_ids(request)
        length = len(request.prompt_embeds if prompt is None else prompt)
        assert result.error is None
        assert result.usage.prompt_tokens == length
        assert [output.index for output in result.outputs] == list(range(sampling.n or 1))
        if case["outputs"] == "beam_width" or case["sampling"] == "temperature":
            assert len({tuple(output.token_ids) for output in result.outputs}) == len(result.outputs)
        if case["outputs"] == "best_of":
            assert result.outputs[0].cumulative_logprob >= result.outputs[1].cumulative_logprob

        rows = []
        for output in result.outputs:
            self._check_text(case, sampling, output)
            logprobs, states = self._forward(request, prompt, output.token_ids[:-1])
            rows.append(states[length:] if rows else states)
            assert (output.logprobs is not None) == case["logprobs"]
            if case["logprobs"]:
                _check_logprobs(output.logprobs, output.token_ids, logprobs[length - 1 :])
            if case["logprobs"] or case["outputs"] in ("best_of", "beam_width"):
                total = logprobs[length - 1 :][range(len(output.token_ids)), output.token_ids].sum()
                assert abs(output.cumulative_logprob - total) < 0.01

        assert (result.prompt_logprobs is not None) == case["prompt_logprobs"]
        if case["prompt_logprobs"]:
            assert result.prompt_logprobs[0] == {}
            _check_logprobs(result.prompt_logprobs[1:], prompt[1:], logprobs[: length - 1])
        assert (result.hidden_states is not None) == case["hidden_states"]
        if case["hidden_states"]:
            torch.testing.assert_close(torch.tensor(result.hidden_states), torch.cat(rows), **TOLERANCE)

    def _check_text(self, case, sampling, output):
        *earlier, last = token_ids = output.token_ids
        assert LEAST_TOKENS <= len(token_ids) <= MOST_TOKENS
        assert set(token_ids) <= set(sampling.allowed_token_ids)
        ends = {EOS, *(sampling.stop_token_ids or ())}
        assert ends.isdisjoint(earlier)
        text = self._tokenizer.decode(earlier if last in ends else token_ids)
        if isinstance(output.stop_reason, str):
            assert (case["stop"], output.finish_reason) == ("stop", "stop")
            assert output.stop_reason in STOP_STRINGS
            assert text.startswith(output.text + output.stop_reason)
        else:
            assert output.text == text
            assert output.stop_reason == (last if last in ends - {EOS} else None)
            assert output.finish_reason == ("stop" if last in ends else "length")
            assert last in ends or len(token_ids) == MOST_TOKENS
        if case["stop"] == "stop":
            late = self._tokenizer.decode(earlier[LEAST_TOKENS:])
            assert not any(stop in late for stop in STOP_STRINGS)
        if case["grammar"] in GRAMMARS:
            is_cut = last != EOS
            whole_characters = text.removesuffix("\ufffd") if is_cut else text
            assert regex.fullmatch(GRAMMARS[case["grammar"]][1], whole_characters, partial=is_cut)

    def _prompt_token_ids(self, request):
        if request.messages:
            return self._tokenizer.apply_chat_template(request.messages, add_generation_prompt=True).input_ids
        return self._tokenizer.encode(request.prompt) if request.prompt else request.prompt_token_ids

    def _forward(self, request, prompt, token_ids):
        """The logprobs and final states at every position."""
        with torch.no_grad(), nullcontext() if request.lora else self._model.disable_adapter():
            rows = self._model.get_input_embeddings()(torch.tensor((prompt or []) + token_ids))
            if prompt is None:
                rows = torch.cat([torch.tensor(request.prompt_embeds), rows])
            computed = self._model(inputs_embeds=rows[None], output_hidden_states=True)
        return computed.logits[0].log_softmax(-1), computed.hidden_states[-1][0]


def _check_logprobs(found, token_ids, expected):
    """Each position lists its own token first, and then the most likely tokens."""
    assert [next(iter(position)) for position in found] == token_ids
    for position, row in zip(found, expected, strict=True):
        values = torch.tensor([entry.logprob for entry in position.values()])
        torch.testing.assert_close(values, row[list(position)], **TOLERANCE)
        torch.testing.assert_close(values.topk(TOP_LOGPROBS)[0], row.topk(TOP_LOGPROBS)[0], **TOLERANCE)
