"""What is kept outside Redis, in a folder or a bucket. `docs/batch-api.md` describes it."""
