from benchmarks.batch_api import FAULTS, Deployment, compare_runs


def test_a_batch_gives_the_same_rows_through_kills_and_pauses(tiny_model, storage_location, tmp_path):
    """The model is the stand-in. A short queue lets few rows through between one fault and the next."""
    flags = [f"--storage={storage_location}", "--batch-lease-seconds=1", "--max-queue-length=32"]
    worker = {"model": tiny_model, "stand_in_step_seconds": 0.005, "lease_seconds": 1}
    with Deployment(tmp_path, flags, worker) as deployment:
        deployment.start()
        assert compare_runs(deployment, 400, len(FAULTS))
