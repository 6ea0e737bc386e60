"""Importing this serves a few requests with the model `$CHAOS_MODEL`, on one thread.

The server that forks the workers imports it, so that each new worker has its kernels and libraries loaded.
"""

import os

from tests.support.engines import Rig, ask

_rig = Rig(os.environ["CHAOS_MODEL"])
_requests = [
    ask("warm up", max_tokens=4, temperature=1, top_p=0.9, logprobs=1, prompt_logprobs=1, presence_penalty=1),
    ask("warm up", max_tokens=4),
]
_rig.run(_requests, _rig.core(threads=1, quantization="int4", kv_cache_tokens=1280, mtp_speculation=True))
del _rig
