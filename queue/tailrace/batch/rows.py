"""The rows of a batch, and the options that decide how a file is read into them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from cyclopts import Parameter

from tailrace.errors import RequestError, TailraceError
from tailrace.openai_format import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH

FileFormat = Literal["jsonl", "csv", "text"]


@Parameter(name="*", group="Input")
@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """These decide what the requests are, so a batch is resumed with those that it began with."""

    format: FileFormat | None = None
    """Unset follows the file's name, and failing that its first line."""
    encoding: str | None = None
    """Of a file that is neither UTF-8 nor UTF-16, such as cp1252."""
    column: str | None = None
    """The CSV column that has the prompts. Unset is `prompt`."""
    image_column: str | None = None
    """The CSV column that has each prompt's image: a path below the input's folder, or a data URL."""
    header_line: int | None = None
    """The line of a CSV file's header. Unset finds it below any title rows."""
    quoting: Literal["csv", "none"] | None = None
    """Whether quotes enclose a table's cells, or are text. Only a TSV that can be read both ways needs it."""
    system: str | None = None
    """A system message to put before each prompt of a CSV or text file."""
    raw: Annotated[bool, Parameter(negative="")] = False
    """Continue the prompts of a CSV or text file as they are, with no chat template."""
    embed: Annotated[bool, Parameter(negative="")] = False
    """Embed the prompts of a CSV or text file."""
    dimensions: int | None = None
    """Of the embeddings, for rows that do not set it."""
    truncate: Annotated[bool, Parameter(negative="")] = False
    """Cut a text to embed or classify that is too long for the model, in rows that do not say."""
    max_tokens: int | None = None
    """For rows that do not set it. Unset is no limit, but 16 for --raw and /v1/completions."""
    temperature: float | None = None
    """For rows that do not set it. 0 is greedy."""
    seed: int | None = None
    """For rows that do not set it."""
    json_schema: Path | None = None
    """A file with the JSON Schema of each answer, for rows with no format or tools of their own."""

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise TailraceError("--system needs the chat template, which --raw leaves out")
        if self.embed and (self.raw or self.system is not None or self.json_schema or self.sampling_defaults):
            raise TailraceError(
                "--embed generates nothing: leave out --raw, --system, --json-schema and the sampling options"
            )
        if self.image_column is not None and (self.raw or self.embed):
            raise TailraceError("--image-column needs the chat template, which --raw and --embed leave out")
        if self.header_line is not None and self.header_line < 1:
            raise TailraceError(f"--header-line must be at least 1, not {self.header_line}")
        if self.dimensions is not None and self.dimensions < 1:
            raise TailraceError(f"--dimensions must be at least 1, not {self.dimensions}")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise TailraceError(f"--max-tokens must be at least 1, not {self.max_tokens}")
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise TailraceError(f"--temperature must be a number from 0 up, not {self.temperature}")

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        values = {"max_tokens": self.max_tokens, "temperature": self.temperature, "seed": self.seed}
        return {name: value for name, value in values.items() if value is not None}

    def pooling_defaults(self, *, embeds: bool) -> dict[str, Any]:
        values = {"truncate": self.truncate, "dimensions": embeds and self.dimensions}
        return {name: value for name, value in values.items() if value}


class Row(NamedTuple):
    """`line` is where it begins, and identifies it. Without a `url`, `body` is a request of our own form."""

    line: int
    custom_id: str | None = None
    url: str | None = None
    body: dict[str, Any] | None = None
    fault: RequestError | None = None
    # A JSON array may be all on one line, so there `line` counts its items, and messages say "item".
    unit: str = "line"


def invalid(problem: str) -> RequestError:
    return RequestError("invalid_request", problem)


def prompt_row(
    line: int, custom_id: str | None, prompt: str, options: InputOptions, system: str = "", image: str = ""
) -> Row:
    """`system` and `image` are the row's own. An image's file is read only when the row is sent."""
    if not prompt and not image:
        return Row(line, custom_id, fault=invalid("the prompt is empty"))
    if options.embed:
        return Row(line, custom_id, EMBEDDINGS_PATH, {"input": prompt})
    if options.raw and system:
        return Row(
            line, custom_id, fault=invalid("a system message needs the chat template; leave out --raw")
        )
    if options.raw:
        return Row(line, custom_id, COMPLETIONS_PATH, {"prompt": prompt})
    system = system or options.system or ""
    messages = [{"role": "system", "content": system}] if system else []
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": prompt}]
    user = {"role": "user", "content": parts if image else prompt}
    return Row(line, custom_id, CHAT_PATH, {"messages": [*messages, user]})
