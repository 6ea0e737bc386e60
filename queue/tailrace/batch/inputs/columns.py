"""From a table's columns to rows, whether they came from CSV, JSON, Parquet or a data frame."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tailrace.api.endpoints import CHAT_PATH
from tailrace.batch.inputs.cells import as_text, find_column
from tailrace.batch.inputs.rows import InputOptions, Row, prompt_row
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError, TailraceError, require_tables_extra

if TYPE_CHECKING:
    from tailrace.batch.inputs.template import Template


@dataclass(frozen=True, slots=True)
class Columns:
    """The columns that one table has for each purpose. `variables` maps the template's names to columns."""

    prompt: str | None
    variables: dict[str, str | None]
    id: str | None
    system: str | None
    image: str | None

    @property
    def used(self) -> list[str]:
        names = self.prompt, *self.variables.values(), self.id, self.system, self.image
        return [name for name in dict.fromkeys(names) if name is not None]


class TableReader:
    """What all the files of one input are read with.

    For an output that is a table, `keep` gets the input's cells: a dict for each row, or an Arrow batch for
    several. Such an output is matched to the input by position, so it uses no ids, and they may repeat.
    """

    def __init__(
        self,
        options: InputOptions,
        note: Callable[[str], None],
        keep: Callable[[Any], None] | None = None,
        *,
        uses_ids: bool = True,
    ) -> None:
        self.options, self.keep, self.uses_ids = options, keep, uses_ids
        self.has_requests = False
        self._note, self._notes = note, set[str]()
        self.template: Template | None = None
        if options.template is not None:
            require_tables_extra("jinja2", "--template")
            from tailrace.batch.inputs import template

            self.template = template.Template(options.template, note)
        self.prompt_columns = self.template.columns if self.template else [options.column or "prompt"]

    def note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            self._note(message)

    def missing(self, names: Sequence[str]) -> list[str]:
        image = self.options.image_column
        wanted = [*self.prompt_columns, *([] if image is None else [image])]
        return [name for name in wanted if find_column(name, names) is None]

    def check(self, names: Sequence[str]) -> None:
        if not (missing := self.missing(names)):
            return
        if missing[0] not in self.prompt_columns:
            advice = "which --image-column names"
        elif self.template:
            advice = "which --template names"
        else:
            advice = "so name the prompts' column with --column, or give --template"
        listed = " or ".join(f"'{excerpt(name)}'" for name in missing)
        raise TailraceError(
            f"it has no column {listed}, {advice}; its columns are {excerpt(', '.join(names), 300)}"
        )

    def columns(self, names: Sequence[str]) -> Columns:
        options, template = self.options, self.template
        prompt = None if template else find_column(self.prompt_columns[0], names)
        variables = {name: find_column(name, names) for name in template.columns} if template else {}
        if template and template.uses_whole_row:
            variables = {name: name for name in names} | variables
        id = (find_column("custom_id", names) or find_column("id", names)) if self.uses_ids else None
        system = None if options.pooling_flag else find_column("system", names)
        if system == prompt or system in variables.values():
            system = None
        elif template and system:
            self.note(f"the column '{system}' is used as each row's system message")
        image = None if options.image_column is None else find_column(options.image_column, names)
        return Columns(prompt, variables, id, system, image)

    def row(self, line: int, columns: Columns, cells: Mapping[Any, Any]) -> Row:
        options, cell = self.options, cells.get
        custom_id = (as_text(cell(columns.id)) or None) if columns.id else None
        system = as_text(cell(columns.system)) if columns.system else ""
        image = _image(cell(columns.image)) if columns.image else ""
        if self.template:
            try:
                prompt = self.template.render({name: cell(key) for name, key in columns.variables.items()})
            except RequestError as error:
                return Row(line, custom_id, error=error)
        elif _is_chat(value := cell(columns.prompt)) and not (
            options.raw or options.pooling_flag or columns.image
        ):
            return Row(line, custom_id, CHAT_PATH, {"messages": _messages(value, system or options.system)})
        else:
            prompt = as_text(value)
        return prompt_row(line, custom_id, "" if prompt.isspace() else prompt, options, system, image)


def _image(cell: Any) -> str:
    """Hugging Face's datasets keep an image as an object with `bytes` and `path`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes) and cell:
        return f"data:image/*;base64,{base64.b64encode(cell).decode()}"
    return as_text(cell)


def _is_chat(cell: Any) -> bool:
    if not isinstance(cell, list) or not cell:
        return False
    return all(isinstance(item, dict) and "role" in item and "content" in item for item in cell)


def _messages(cell: Any, system: str | None) -> list[dict[str, Any]]:
    """Arrow gives each message the fields of all the others, as nulls."""
    messages = [{name: value for name, value in item.items() if value is not None} for item in cell]
    if system and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages
