"""Draw the JSON of `benchmarks.serving` as SVG: for each workload, one bar for each target."""

from html import escape
from pathlib import Path

import msgspec

from benchmarks.command_line import run_command
from benchmarks.report import Report, Row, markdown_table
from tailrace import TailraceError

_MARGIN, _LONGEST_BAR, _FIGURE, _LINE, _LETTER = 16, 460, 80, 22, 7
_OURS, _PEER = "#1f6feb", "#9aa4af"


def merged(files: list[Path]) -> Report:
    """Where a target ran a workload more than once, as with different settings, its best run counts."""
    reports = []
    for path in files:
        try:
            reports.append(msgspec.json.decode(path.read_bytes(), type=Report))
        except (OSError, msgspec.DecodeError) as error:
            raise TailraceError(f"cannot read results from {path}: {error}") from error
        first, last = reports[0], reports[-1]
        if (last.model, last.machine, last.sampling) != (first.model, first.machine, first.sampling):
            raise TailraceError(f"{path} is of another model, machine or sampling than {files[0]}")
    best: dict[tuple[str, str], Row] = {}
    for row in (row for report in reports for row in report.rows):
        key = row.workload, row.target
        best[key] = max(best.get(key, row), row, key=lambda each: each.median.tokens_per_second)
    if not best:
        raise TailraceError("the files hold no result")
    return msgspec.structs.replace(reports[0], rows=list(best.values()))


def _text(x: float, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'


def draw(report: Report) -> str:
    bar_start = 2 * _MARGIN + _LETTER * max(len(row.target) for row in report.rows)
    width, y = bar_start + _LONGEST_BAR + _FIGURE, _MARGIN + 12
    parts = [
        _text(_MARGIN, y, "Output tokens per second, each workload on its own scale", 'font-size="16"'),
        _text(_MARGIN, y := y + _LINE, f"{report.model} on {report.machine}", 'fill="#59636e"'),
    ]
    for workload, rows in report.by_workload().items():
        parts.append(_text(_MARGIN, y := y + _LINE + 10, workload, 'font-weight="bold"'))
        fastest = max(row.median.tokens_per_second for row in rows)
        for row in rows:
            y += _LINE
            speed = row.median.tokens_per_second
            length = _LONGEST_BAR * speed / fastest
            colour = _OURS if row.target.startswith("tailrace") else _PEER
            parts += [
                _text(bar_start - 8, y, row.target, 'text-anchor="end"'),
                f'<rect x="{bar_start}" y="{y - 13}" width="{length:.1f}" height="16" fill="{colour}"/>',
                _text(bar_start + length + 6, y, f"{speed:.1f}"),
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + _MARGIN}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def chart(files: list[Path], /, *, output: Path) -> None:
    """Draw one or more result files as one chart, and print them as one table."""
    report = merged(files)
    output.write_text(draw(report), encoding="utf-8")
    print(markdown_table(report))


if __name__ == "__main__":
    run_command(chart)
