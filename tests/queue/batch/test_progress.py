from types import SimpleNamespace

from tailrace.batch import progress as module


def test_new_rows_keep_the_rate_when_no_worker_is_listed(monkeypatch, capsys):
    monkeypatch.setattr(module, "_LOG_SECONDS", 0)
    progress = module.Progress(2)
    progress.start(expects_worker=False)
    progress.count(SimpleNamespace(error=None))
    progress.tokens += 3

    progress.set_has_worker(False)
    progress.show()
    said = capsys.readouterr().err
    assert "rows/s" in said
    assert "worker" not in said

    progress.set_has_worker(False)
    progress.show()
    assert "1/2 rows, waiting for a worker" in capsys.readouterr().err
