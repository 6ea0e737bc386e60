"""OpenAI's Batches API. The storage is the truth, and Redis only says which gateway should run a batch."""
