from xml.etree import ElementTree

import msgspec
import pytest

from benchmarks.chart import chart
from benchmarks.figures import Figures, Trace, median_of, summarize
from benchmarks.report import Report, Row
from benchmarks.workloads import Job
from tailrace import TailraceError


def at_speed(tokens_per_second):
    return Figures(tokens_per_second, 1.0, 1.0, 1.0, 1.0, 1.0, 1, 1, 0)


def test_figures_follow_from_the_moments_of_delivery():
    jobs = [Job([1, 2], 3), Job([3], 2)]
    traces = [Trace([1.0, 1.1, 1.3], 1.3, 2, 3), Trace([2.0, 2.4], 2.5, 1, 2, cached_tokens=1)]
    figures = msgspec.structs.astuple(summarize(jobs, traces, {}))
    assert figures == pytest.approx((2.0, 2.5, 1500, 1990, 200, 396, 3, 5, 1))


@pytest.mark.parametrize("trace", [Trace([1.0], 1.0, 2, 2), Trace([1.0], 1.0, 1, 3), Trace([], 1.0, 2, 3)])
def test_a_target_that_did_other_work_gets_no_figures(trace):
    with pytest.raises(TailraceError, match="request 1 has 2 prompt tokens and asks for 3"):
        summarize([Job([1, 2], 3)], [trace], {})


def test_rounds_are_combined_by_their_median():
    assert median_of([at_speed(9.0), at_speed(1.0), at_speed(2.0)]) == at_speed(2.0)


def test_the_chart_draws_each_targets_best_run_to_scale(tmp_path):
    files = [tmp_path / "first.json", tmp_path / "second.json"]
    for path, speeds in zip(files, [{"tailrace": 80.0, "<peer>": 20.0}, {"<peer>": 10.0}], strict=True):
        rows = [Row("mixed", name, at_speed(speed), [], None, None) for name, speed in speeds.items()]
        path.write_bytes(msgspec.json.encode(Report(model="m", machine="c", seed=0, sampling={}, rows=rows)))
    chart(files, output=tmp_path / "chart.svg")
    drawing = ElementTree.parse(tmp_path / "chart.svg").getroot()
    ours, peer = (float(bar.get("width")) for bar in drawing.findall("{*}rect")[1:])
    assert ours == 4 * peer
    assert {"<peer>", "20.0", "80.0"} <= {text.text for text in drawing.findall("{*}text")}
