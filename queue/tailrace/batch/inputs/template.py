"""`--template`: sandboxed Jinja over a row's cells. A cell is only ever a value, and is never rendered."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import wraps
from typing import Any

from jinja2 import ChainableUndefined, StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tailrace.batch.inputs.cells import as_json, as_text
from tailrace.batch.inputs.lines import MAX_LINE_LENGTH
from tailrace.batch.inputs.rows import invalid
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError, TailraceError

# A step is a turn of a loop, a call, or this many characters or items that an operation makes.
_MAX_STEPS, _ITEMS_PER_STEP = 1_000_000, 100
_MAX_INTEGER_BITS, _MAX_ROUNDED_PLACES = 2**14, 1000
_FUNCTIONS = ("range", "dict", "namespace", "cycler", "joiner")
# These allocate as much as an argument says, before their result can be measured.
_TAKE_A_SIZE = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"}
_TAKE_A_SIZE |= {"to_bytes"}
_HUGE_WIDTH = re.compile(r"(%(\(\w*\))?|\{[^{}:]*:)[^\s{}%]{0,4}?[0-9]{8}")


class _Null(ChainableUndefined):
    """An empty cell. As `None`, it would come out of filters and `~` as the word None."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "null"

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)

    __hash__ = ChainableUndefined.__hash__


_NULL = _Null(hint="a cell that it computes with is empty; give that a value with `| default(...)`")


class Template:
    """`columns` are those that it names. With `uses_whole_row`, it may read any other too."""

    def __init__(self, source: str, note: Callable[[str], None]) -> None:
        self._sandbox = sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            self.columns, self.uses_whole_row = _columns_of(tree)
            self._fields = {key for node in tree.find_all(_LOOK_UPS) if (key := _constant_key(node))}
            if any("\\n" in node.data for node in tree.find_all(nodes.TemplateData)):
                note("the \\n in --template is not a line break: write {{ '\\n' }}, or use --template-file")
            self._template = sandbox.from_string(_Metering().visit(tree).set_environment(sandbox))
        except TemplateSyntaxError as error:
            advice = "a column with spaces in its name is written {{ row['Body Text'] }}"
            problem = excerpt(str(error.message), 300)
            raise TailraceError(f"line {error.lineno} of --template: {problem} ({advice})") from None
        except ValueError:  # Python refuses to convert it.
            raise TailraceError("--template has a number of thousands of digits") from None
        except (RecursionError, SyntaxError):
            raise TailraceError("--template is nested too deeply") from None
        if not self.columns and not self.uses_whole_row:
            raise TailraceError(
                "--template names no column, so all prompts would be the same: write {{ name }}"
            )

    @property
    def unseen_fields(self) -> list[str]:
        """The fields that it has looked for inside cells, and has found in none."""
        return sorted((self._sandbox.missed - self._sandbox.found) & self._fields)

    def render(self, cells: Mapping[str, Any]) -> str:
        """Raises `RequestError` for a fault of this row, and `TailraceError` for one of the template."""
        self._sandbox.steps = 0
        pieces, length = [], 0
        try:
            row = {name: cell if type(cell) is str else _with_nulls(cell) for name, cell in cells.items()}
            # `new_context` would copy the template's chain of globals, which takes longer than most rows do.
            variables = {**self._sandbox.globals, **row, "row": row}
            context = Context(self._sandbox, variables, None, self._template.blocks)
            for piece in self._template.root_render_func(context):
                pieces.append(piece)
                _check_length(length := length + len(piece))
        except TailraceError:
            raise
        except SecurityError as error:
            raise TailraceError(f"--template may not do this: {error}") from None
        except Exception as error:  # A template can raise whatever Python's operators and methods do.
            raise invalid(
                f"the template failed: {excerpt(str(error) or type(error).__name__, 200)}"
            ) from None
        return "".join(pieces)


_LOOK_UPS = (nodes.Getattr, nodes.Getitem)


def _columns_of(tree: nodes.Template) -> tuple[list[str], bool]:
    """`namespace` is a column in `{{ namespace }}`, and Jinja's function only where it is called."""
    called = [call.node for call in tree.find_all(nodes.Call)]
    functions = {node.name for node in called if isinstance(node, nodes.Name)} & set(_FUNCTIONS)
    uses = [node.name for node in tree.find_all(nodes.Name)]
    free = (meta.find_undeclared_variables(tree) | (set(_FUNCTIONS) - _assigned(tree))) - functions
    keys = [
        key
        for node in tree.find_all(_LOOK_UPS)
        if getattr(node.node, "name", "") == "row" and (key := _constant_key(node))  # type: ignore[attr-defined]
        if "row" in free and not any(node is callee for callee in called)
    ]
    names = [name for name in uses if name in free and name != "row"]
    return list(dict.fromkeys(names + keys)), "row" in free and uses.count("row") > len(keys)


def _assigned(tree: nodes.Template) -> set[str]:
    return {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}


def _constant_key(node: nodes.Node) -> str | None:
    key = node.attr if isinstance(node, nodes.Getattr) else getattr(getattr(node, "arg", None), "value", None)
    return key if isinstance(key, str) else None


def _with_nulls(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, dict):
        return {key: _with_nulls(value) for key, value in cell.items()}
    if isinstance(cell, list):
        return list(map(_with_nulls, cell))
    return _NULL if cell is None or (isinstance(cell, float) and cell != cell) else cell


def _check_length(length: int) -> None:
    if length > MAX_LINE_LENGTH:
        raise RequestError("too_large", f"the template makes more than {MAX_LINE_LENGTH} characters of it")


class _Metering(NodeTransformer):
    """Passes loops and `~` through filters that count them, since the sandbox has no hook for either."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_turns", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Filter(node, "string", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from Python's internals. This one also bounds its time and memory."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=self._printed, optimized=False)
        self.steps = 0
        self.found: set[str] = set()
        self.missed: set[str] = set()
        self.globals = {name: self.globals[name] for name in _FUNCTIONS}
        # Jinja's own `tojson` is for HTML: it escapes `<`, `'` and all that is not ASCII.
        filters: dict[str, Any] = self.filters | {"tojson": as_json, "string": as_text}
        self.filters = {name: self._metered(name, function) for name, function in filters.items()}
        self.filters["_turns"] = self._turns
        self.tests["none"] = lambda value: value is None or value is _NULL

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field comes before a method, so `order.items` is the field where there is one."""
        if isinstance(obj, dict) and (attribute in obj or not hasattr(obj, attribute)):
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """JSON leaves out the fields that a row has no value for, so a missing one is null."""
        if isinstance(obj, dict) and isinstance(argument, str):
            if len(argument) < 256 and len(self.found) + len(self.missed) < 2**16:
                (self.found if argument in obj else self.missed).add(argument)
            return obj.get(argument, _NULL)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is _NULL:  # Such as `title.strip()` for an empty cell.
            return _NULL
        _check_arguments(getattr(function, "__name__", ""), (*args, *kwargs.values()))
        return self._spend(super().call(context, function, *args, **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (wrapped := super().wrap_str_format(value)) is not None:
            _check_arguments("format", (value.__self__,))
        return wrapped

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise invalid("the template makes a number of thousands of digits")
        elif operator == "*":
            for items, count in (left, right), (right, left):
                if isinstance(items, Sized) and isinstance(count, int):
                    _check_length(len(items) * count)
        elif operator == "%":
            _check_arguments("format", (left,))
        return self._spend(super().call_binop(context, operator, left, right))

    def _printed(self, value: Any) -> str:
        text = value if type(value) is str else as_text(value)
        self._spend(text)
        return text

    def _metered(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            _check_arguments(name, (*args, *kwargs.values()))
            return self._spend(function(*args, **kwargs))

        return metered

    def _turns(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._spend(None)
            yield item

    def _spend(self, result: Any) -> Any:
        length = len(result) if isinstance(result, (str, list, tuple)) else 0
        _check_length(length)
        self.steps += 1 + length // _ITEMS_PER_STEP
        if self.steps > _MAX_STEPS:
            raise TailraceError(
                f"--template takes more than {_MAX_STEPS:,} steps for one row: shorten its loops"
            )
        return result


def _check_arguments(function: str, arguments: tuple[Any, ...]) -> None:
    if function in _TAKE_A_SIZE:
        sizes = arguments[1:] if function == "tojson" else arguments
        _check_length(max((size for size in sizes if isinstance(size, int)), default=0))
    elif function == "round":  # It raises 10 to the power of its precision.
        if any(isinstance(places, int) and abs(places) > _MAX_ROUNDED_PLACES for places in arguments[1:]):
            raise invalid(f"the template rounds to more than {_MAX_ROUNDED_PLACES} places")
    elif function == "format" and arguments and _HUGE_WIDTH.search(str(arguments[0])):
        _check_length(MAX_LINE_LENGTH + 1)
