"""Checks a request to generate text, and opens it."""

from msgspec.structs import replace

from tailrace.errors import RequestError
from tailrace.messages import Request
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo, CoreRequest
from tailrace_engine.generation import Generation
from tailrace_engine.images import check_image_fields, image_reader
from tailrace_engine.progress import INPUT_RULES, decode_progress
from tailrace_engine.text.hidden_states import HiddenStates
from tailrace_engine.text.options import OptionReader
from tailrace_engine.text.prompt import read_prompt
from tailrace_engine.text.tokenizer import Tokenizer


class GenerationReader:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._config, self._tokenizer = checkpoint, config, tokenizer
        self._options = OptionReader(checkpoint, config, tokenizer)
        self._images = image_reader(checkpoint, config, tokenizer)

    def open(self, request: Request, base: CoreRequest, info: CoreInfo, progress: list[bytes]) -> Generation:
        check_image_fields(request, self._images is not None)
        rules = decode_progress(progress[0]).input_rules if progress else INPUT_RULES
        if rules > INPUT_RULES:
            raise RequestError(
                "failed", f"its progress has input rules {rules}, from a newer worker than this"
            )
        verbatim = rules == 0
        token_ids, inserts = read_prompt(
            request, self._tokenizer, info, base.arrival_ms, self._images, verbatim
        )
        options = self._options.read(request, len(token_ids), info, verbatim)
        states = None
        if request.return_hidden_states:
            states = HiddenStates(options, len(token_ids), info, self._config)
        work = replace(
            base,
            prompt_token_ids=token_ids,
            params=options.params,
            seed=base.seed if options.seed is None else options.seed,
            extras=replace(base.extras, inserts=inserts),
            side_work=self._images.side_work(inserts) if self._images else (),
        )
        return Generation(work, options, self._tokenizer, self._checkpoint, progress, states)
