import gc

from tests.support.checkpoints import real_model, tiny_model
from tests.support.interpreter import strict_interpreter
from tests.support.redis import redis_client, redis_topology, redis_url

__all__ = ["real_model", "redis_client", "redis_topology", "redis_url", "strict_interpreter", "tiny_model"]


def pytest_collection_finish():
    """A full collection of all that the tests import would stop this process for most of a second."""
    gc.freeze()
