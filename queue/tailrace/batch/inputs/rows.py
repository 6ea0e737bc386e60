"""The rows of a batch, and the options that decide how a file is read into them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from cyclopts import Parameter

from tailrace.api.endpoints import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, POOLING_PATH
from tailrace.wire.errors import RequestError, TailraceError, check_option
from tailrace.wire.token_scores import Aggregation

FileFormat = Literal["jsonl", "csv", "text", "parquet"]


@Parameter(name="*", group="Input")
@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """These decide what the requests are, so a batch is resumed with those that it began with."""

    format: FileFormat | None = None
    """Unset follows the file's name, and failing that its first line."""
    encoding: str | None = None
    """Of a file that is neither UTF-8 nor UTF-16, such as cp1252."""
    column: str | None = None
    """The column, or the field of JSONL, that has the prompts. Unset is `prompt`."""
    template: str | None = None
    """Jinja that makes each prompt from a row's columns, such as `Summarize {{ title }}`."""
    image_column: str | None = None
    """The column that has each prompt's image: a path below the input's folder, or a data URL."""
    header_line: int | None = None
    """The line of a CSV file's header. Unset finds it below any title rows."""
    quoting: Literal["csv", "none"] | None = None
    """Whether quotes enclose a table's cells, or are text. Only a TSV that can be read both ways needs it."""
    system: str | None = None
    """A system message to put before each prompt of a table or text file."""
    raw: Annotated[bool, Parameter(negative="")] = False
    """Continue the prompts of a table or text file as they are, with no chat template."""
    embed: Annotated[bool, Parameter(negative="")] = False
    """Embed the prompts of a table or text file."""
    entities: Annotated[bool, Parameter(negative="")] = False
    """Find the entities in the prompts of a table or text file, with a token classifier."""
    aggregation_strategy: Aggregation | None = None
    """How --entities labels a word of several tokens. Unset is `first`."""
    dimensions: int | None = None
    """Of the embeddings, for rows that do not set it."""
    truncate: Annotated[bool, Parameter(negative="")] = False
    """Cut a text that is too long to embed or classify, or for T5 or BART, in rows that do not say."""
    max_tokens: int | None = None
    """For rows that do not set it. Unset is no limit, but 16 for --raw and /v1/completions."""
    temperature: float | None = None
    """For rows that do not set it. 0 is greedy."""
    seed: int | None = None
    """For rows that do not set it."""
    json_schema: Path | None = None
    """A file with the JSON Schema of each answer, for rows with no format or tools of their own."""

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise TailraceError("give either --column or --template, which names its own columns")
        if self.raw and self.system is not None:
            raise TailraceError("--system needs the chat template, which --raw leaves out")
        generation_options = self.system, self.json_schema, *self.sampling_defaults.values()
        if self.entities and (self.embed or self.dimensions is not None):
            raise TailraceError("--entities makes no embeddings: leave out --embed and --dimensions")
        if self.aggregation_strategy is not None and not self.entities:
            raise TailraceError("--aggregation-strategy goes with --entities")
        if self.aggregation_strategy not in (None, *(known := get_args(Aggregation))):
            raise TailraceError(f"--aggregation-strategy must be one of {', '.join(known)}")
        if (flag := self.pooling_flag) and (self.raw or any(each is not None for each in generation_options)):
            raise TailraceError(
                f"{flag} generates nothing: leave out --raw, --system, --json-schema and the sampling options"
            )
        if self.image_column is not None and (self.raw or flag):
            others = f"--raw and {flag or '--embed'}"
            raise TailraceError(f"--image-column needs the chat template, which {others} leave out")
        for name in "header_line", "dimensions", "max_tokens":
            if (value := getattr(self, name)) is not None:
                check_option(name, value, 1)
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise TailraceError(f"--temperature must be a number from 0 up, not {self.temperature}")

    @property
    def pooling_flag(self) -> str | None:
        """The option, if any, with which prompts are pooled and nothing is generated."""
        return "--embed" if self.embed else "--entities" if self.entities else None

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "temperature": self.temperature, "seed": self.seed}

    @property
    def truncation(self) -> dict[str, Any]:
        """For a row that generates. To a pooling endpoint, this field would override a row's `truncate`."""
        return {"truncate_prompt_tokens": -1 if self.truncate else None}

    @property
    def pooling_defaults(self) -> dict[str, Any]:
        return {"truncate": self.truncate or None, "dimensions": self.dimensions}


class Row(NamedTuple):
    """A row is identified by the `line` on which it begins. Without a `url`, `body` is a Tailrace request."""

    line: int
    custom_id: str | None = None
    url: str | None = None
    body: dict[str, Any] | None = None
    error: RequestError | None = None
    # `line` counts the items of a JSON array or the rows of Parquet or several files, as messages say.
    unit: str = "line"


def invalid(problem: str) -> RequestError:
    return RequestError("invalid_request", problem)


def prompt_row(
    line: int, custom_id: str | None, prompt: str, options: InputOptions, system: str = "", image: str = ""
) -> Row:
    """`system` and `image` are the row's own. An image's file is read only when the row is sent."""
    if not prompt and not image:
        return Row(line, custom_id, error=invalid("the prompt is empty"))
    if options.embed:
        return Row(line, custom_id, EMBEDDINGS_PATH, {"input": prompt})
    if options.entities:
        body = {"task": "token_classify", "aggregation_strategy": options.aggregation_strategy}
        # The journal keeps every token's scores too, which take four times the room as decimals.
        return Row(line, custom_id, POOLING_PATH, body | {"input": prompt, "encoding_format": "base64"})
    if options.raw and system:
        problem = "a system message needs the chat template; leave out --raw"
        return Row(line, custom_id, error=invalid(problem))
    if options.raw:
        return Row(line, custom_id, COMPLETIONS_PATH, {"prompt": prompt})
    system = system or options.system or ""
    messages = [{"role": "system", "content": system}] if system else []
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": prompt}]
    user = {"role": "user", "content": parts if image else prompt}
    return Row(line, custom_id, CHAT_PATH, {"messages": [*messages, user]})
