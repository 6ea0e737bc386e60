"""Logits processors: the built-in masks, bans, biases and penalties, and a request's own functions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tailrace.wire.pickles import Pickled, summary
from tailrace_engine.messages import SamplingParams
from tailrace_engine.step_plan import NewRow
from tailrace_kernels.interface import Kernels
from tailrace_kernels.logit_options import ABSENT, ROW_OPTIONS, LogitOptions, mask_words
from tailrace_kernels.staging import Int32s, stage

_OFFSETS = "allowed", "banned", "stops", "biases"


@dataclass(slots=True, eq=False)
class _RequestOptions:
    """One request's options in the kernels' form, which all its sequences share."""

    params: SamplingParams
    options: npt.NDArray[np.void]  # a `ROW_OPTIONS` record, whose offsets count from the start of `lists`
    lists: Int32s
    start: int | None = None  # where `lists` begins in the device's buffer, once it is uploaded


class BuiltinProcessors:
    """A step takes the same few device operations, whatever its number of rows and their options.

    The kernels read each sequence's tokens on the device, so no option makes the host wait for the last step.
    """

    def __init__(self, kernels: Kernels, token_ids: Tensor, vocabulary: int) -> None:
        self._kernels, self._token_ids, self._vocabulary = kernels, token_ids, vocabulary
        self._latest = self._no_options = _encode(SamplingParams(max_tokens=0), vocabulary)
        # These four are indexed by row. A row that is not set can still take a mask.
        self._requests: dict[int, _RequestOptions] = {}
        self._options = np.full(len(token_ids), self._no_options.options)
        self._starts, self._min_tokens = np.zeros((2, len(token_ids)), np.int32)
        self._lists, self._used = token_ids.new_zeros(1), 0
        self._has_new_lists = False

    def set_row(self, new: NewRow) -> None:
        row, params = new.row, new.params
        if params is not self._latest.params:
            self._latest = _encode(params, self._vocabulary)
        self._requests[row], self._options[row] = self._latest, self._latest.options
        self._options["prompt_start"][row] = params.blank_tokens
        self._options["output_start"][row] = new.prompt_length
        self._min_tokens[row] = params.min_tokens
        self._has_new_lists |= len(self._latest.lists) > 0

    def clear_row(self, row: int) -> None:
        del self._requests[row]
        self._options[row], self._starts[row] = self._no_options.options, 0

    def apply(
        self,
        logits: Tensor,
        rows: Int32s,
        lengths: Int32s,
        masks: dict[int, bytes],
        selected: npt.NDArray[np.bool_],
    ) -> None:
        """Process the `selected` samples in place. The other arguments are those of `Sampler.sample`."""
        if self._has_new_lists:
            self._upload_lists()
        options = self._options[rows]
        options["logits_row"], options["row"], options["length"] = np.arange(len(rows)), rows, lengths
        options["mask"][list(masks)] = np.arange(len(masks))
        for name in _OFFSETS:
            options[name] += np.where(options[name] == ABSENT, 0, self._starts[rows])
        options["stops_count"] *= lengths - options["output_start"] < self._min_tokens[rows]

        words = mask_words(self._vocabulary)
        packed = b"".join([mask[: 4 * words].ljust(4 * words, b"\0") for mask in masks.values()])
        table = np.frombuffer(packed, np.int32).reshape(-1, words)
        self._kernels.process_logits(
            logits, LogitOptions(options[selected], table, self._token_ids, self._lists)
        )

    def _upload_lists(self) -> None:
        """Append the new lists in one copy. If they do not fit, make a new buffer of those in use."""
        in_use = dict.fromkeys(self._requests.values())
        new = [each for each in in_use if each.start is None]
        if self._used + sum(len(each.lists) for each in new) > len(self._lists):
            new, self._used = list(in_use), 0
            self._lists = self._token_ids.new_empty(2 * sum(len(each.lists) for each in new))
        start = self._used
        for each in new:
            each.start, self._used = self._used, self._used + len(each.lists)
        if self._used > start:
            values = stage(np.concatenate([each.lists for each in new]), np.int32, self._lists.device)
            self._lists[start : self._used].copy_(values, non_blocking=True)
        self._starts[list(self._requests)] = [each.start or 0 for each in self._requests.values()]
        self._has_new_lists = False


def _encode(params: SamplingParams, vocabulary: int) -> _RequestOptions:
    options, lists = np.zeros((), ROW_OPTIONS), [np.zeros(0, np.int32)]
    options["mask"] = options["allowed"] = ABSENT
    options["repetition"] = params.repetition_penalty
    options["frequency"], options["presence"] = params.frequency_penalty, params.presence_penalty

    def add(name: str, values: npt.ArrayLike) -> None:
        options[name] = sum(map(len, lists))
        lists.append(np.ravel(np.asarray(values, np.int32)))

    if params.allowed_token_ids is not None:
        allowed = np.zeros(32 * mask_words(vocabulary), bool)
        allowed[params.allowed_token_ids] = True
        add("allowed", np.packbits(allowed, bitorder="little").view(np.int32))
    if sequences := params.bad_token_sequences:
        options["banned_count"] = len(sequences)
        options["banned_length"] = longest = max(map(len, sequences))
        add("banned", np.transpose([[ABSENT] * (longest - len(tokens)) + tokens for tokens in sequences]))
    if params.min_tokens:
        stops = params.eos_token_ids | params.ignored_eos_token_ids | params.stop_token_ids
        options["stops_count"] = len(inside := [token for token in stops if 0 <= token < vocabulary])
        add("stops", inside)
    if biases := params.logit_bias:
        options["biases_count"] = len(biases)
        add("biases", np.append(list(biases), np.array(list(biases.values()), np.float32).view(np.int32)))
    return _RequestOptions(params, options, np.concatenate(lists))


class CustomProcessors:
    """One sequence's copies of its request's pickled processors, which are loaded at its first sample.

    They are the caller's code, so nothing that they do or return is trusted.
    """

    def __init__(self, pickles: list[bytes], prompt_length: int) -> None:
        self._pickles, self._prompt_length = pickles, prompt_length
        self._loaded: list[tuple[Callable[..., object], bool]] = []  # with whether each takes the prompt

    def apply(self, logits: Tensor, token_ids: Tensor) -> str | None:
        """Change `logits` in place, or leave them and return what went wrong.

        Reading the tokens waits for the device, so a processor also sees those of the steps in flight.
        """
        tokens, changed = token_ids.tolist(), logits.clone()
        for index, data in enumerate(self._pickles):
            try:
                if index == len(self._loaded):
                    loaded = Pickled(data).load()
                    self._loaded.append((loaded, _takes_prompt(loaded)))
                process, takes_prompt = self._loaded[index]
                prompt = [tokens[: self._prompt_length]] if takes_prompt else []
                changed = _checked(process(*prompt, tokens[self._prompt_length :], changed), logits)
            except BaseException as error:  # A processor may even call `sys.exit`.
                return f"sampling.logits_processors[{index}] failed: {summary(error)}"
        logits.copy_(changed)
        return None


def _takes_prompt(process: Callable[..., object]) -> bool:
    signature = inspect.signature(process.forward if isinstance(process, torch.nn.Module) else process)
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(p.kind in positional and p.default is p.empty for p in signature.parameters.values()) == 3


def _checked(result: object, like: Tensor) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"it must return a tensor, not {type(result).__name__}")
    if result.shape != like.shape or not result.is_floating_point():
        found = f"{result.dtype} of shape {list(result.shape)}"
        raise TypeError(f"it must return floats of shape {list(like.shape)}, not {found}")
    plain = torch.empty_like(like).copy_(result.detach())
    if not isfinite(plain.max().item()):
        raise ValueError("it returned NaN or infinity, or ruled out every token")
    return plain
