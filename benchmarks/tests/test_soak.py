import pytest

from benchmarks import soak
from tailrace import TailraceError


@pytest.mark.slow
async def test_the_soak_ends_every_request_labels_its_stand_in_and_fails_on_growth(capsys):
    with pytest.raises(TailraceError, match="worker and engine and redis grew"):
        await soak.soak(requests=100, rounds=1, stand_in=True, allowed_growth_mib=-1)
    printed = capsys.readouterr().out
    assert "stand-in" in printed.splitlines()[0]
    assert "\n| 100 | " in printed
    assert set(printed.splitlines()[-2].split(", ")) == {"96 finished", "2 cancelled", "2 invalid_request"}
