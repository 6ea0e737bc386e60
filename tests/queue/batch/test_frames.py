import asyncio
import builtins
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import redis

from tailrace import TailraceError, run_batch
from tailrace.redis_io.keys import QueueKeys
from tests.support.batch_files import QUEUE
from tests.support.redis import wait_until

pytestmark = pytest.mark.usefixtures("worker")

RAW = {"queue": QUEUE, "raw": True, "max_tokens": 3}


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_a_table_comes_back_as_its_own_kind_with_the_answers(redis_url, answer_to, make):
    table = make({"id": [1, 1, 2], "text": ["one", None, "three"]})
    result = run_batch(table, redis_url, column="text", **RAW)
    assert type(result) is type(table)
    assert pa.table(result).select(["id", "answer", "completion_tokens", "error"]).to_pydict() == {
        "id": [1, 1, 2],
        "answer": [answer_to("one"), None, answer_to("three")],
        "completion_tokens": [3, None, 3],
        "error": [None, "invalid_request: row 2: the prompt is empty", None],
    }
    assert table.shape == (3, 2)
    assert run_batch(table[:0], redis_url, column="text", **RAW).shape == (0, 7)


def test_pandas_keeps_its_index_and_columns_that_arrow_cannot_hold(redis_url, answer_to):
    cells = {
        "mixed": [1, "a"],
        "tags": [np.array([0.1], np.float32), pd.NA],
        "at": pd.to_datetime(["2024-01-05 13:00", None]),
        0: np.array([0.1, np.nan], np.float32),
        "objects": [object(), object()],
    }
    frame = pd.DataFrame(cells, pd.MultiIndex.from_tuples([("k", 1), ("k", 1)], names=["key", None]))
    result = run_batch(frame, redis_url, template="{{key}}{{mixed}}{{tags}}{{at}}{{row['0']}}", **RAW)
    pd.testing.assert_frame_equal(result.iloc[:, :5], frame)
    assert result["answer"].tolist() == [answer_to("k1[0.1]2024-01-05 13:00:000.1"), answer_to("ka")]


async def test_a_notebook_gets_a_bar_while_its_own_loop_runs(redis_url, answer_to, monkeypatch, capsys):
    shell = type("ZMQInteractiveShell", (), {})
    monkeypatch.setattr(builtins, "get_ipython", shell, raising=False)
    assert asyncio.get_running_loop().is_running()
    result = run_batch(pl.DataFrame({"prompt": ["one", "two"]}), redis_url, **RAW)
    assert result["answer"].to_list() == [answer_to("one"), answer_to("two")]
    assert f"\r{'█' * 16} 2/2 rows" in capsys.readouterr().err


def test_a_journal_lets_a_call_go_on_and_holds_it_to_its_table(redis_url, answer_to, tmp_path, capsys):
    table, options = pa.table({"prompt": ["one", "two"]}), {"journal": tmp_path / "journal", **RAW}
    assert len(run_batch(table, redis_url, limit=1, **options)) == 1
    assert run_batch(table, redis_url, **options)["answer"].to_pylist() == [
        answer_to("one"),
        answer_to("two"),
    ]
    assert "1 of 2 rows are already written" in capsys.readouterr().err
    with pytest.raises(TailraceError, match="the input has changed"):
        run_batch(table.take([1, 0]), redis_url, **options)


def test_an_interrupt_takes_the_rows_out_of_the_queue(redis_url):
    requests = QueueKeys(queue="unserved").requests

    def interrupt():
        wait_until(lambda: server.xlen(requests) == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with redis.Redis.from_url(redis_url, protocol=2) as server:
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                run_batch(pa.table({"prompt": ["one", "two"]}), redis_url, queue="unserved")
        finally:
            signal.signal(signal.SIGINT, handler)
        assert server.xlen(requests) == 0


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (pa.table({"text": ["a"]}), {}, "no column 'prompt'.* `column`.* are text"),
        (pa.table({"prompt": ["a"]}), {"max_tokens": 0}, "`max_tokens` must be"),
        (pa.table({"prompt": ["a"]}), {"json_schema": {"city": "Oslo"}}, "not a JSON Schema"),
        (["a"], {}, "not a list"),
    ],
)
def test_a_mistake_is_named_in_pythons_terms(redis_url, table, options, cause):
    with pytest.raises(TailraceError, match=cause):
        run_batch(table, redis_url, **options)


def test_the_extras_packages_are_imported_only_when_they_are_needed():
    code = (
        "import sys, tailrace; assert 'redis' not in sys.modules; "
        "import tailrace.cli.batch; tailrace.run_batch; "
        "print({'pyarrow', 'pandas', 'polars', 'jinja2', 'obstore'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100) == "set()\n"
