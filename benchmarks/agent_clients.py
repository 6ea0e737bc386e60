"""Has agent libraries run tool loops through a gateway and a worker, whose model's replies are scripted."""

import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.command_line import run_command
from tailrace import TailraceError
from tests.support.gateway import KEY_FLAGS, KEYS, GatewayProcess
from tests.support.redis import RedisServer
from tests.support.reply_formats import as_json
from tests.support.scripted_model import HERMES, SCRIPTED_OPTIONS, save_scripted_model, script
from tests.support.workers import WorkerProcess


def main(python: Path) -> None:
    """`python` is that of an environment with `openai-agents`, `pydantic-ai` and `anthropic`."""
    call = "weather", {"city": "Oslo"}
    # The runner ignores a grammar's mask, so each reply has its form: a call that is required is plain JSON.
    in_text = script(HERMES.calls([call]), '{"rain": true}')
    prompts = in_text, script(as_json(*call), as_json("final_result", {"rain": True}))
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as redis,
        WorkerProcess(redis.url, save_scripted_model(Path(folder)), **SCRIPTED_OPTIONS) as worker,
        GatewayProcess(redis.url, *KEY_FLAGS, f"--storage={folder}") as gateway,
    ):
        worker.wait_until_ready()
        # Nothing else is passed on, so that no library finds a real key, a proxy or a collector of traces.
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "OPENAI_BASE_URL": f"{gateway.url}/v1",
            "OPENAI_API_KEY": KEYS["ada"],
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "PYDANTIC_AI_NO_VERSION_CHECK": "1",
            "PYDANTIC_AI_NO_BANNER": "1",
            "ANTHROPIC_BASE_URL": gateway.url,
            "ANTHROPIC_API_KEY": KEYS["ada"],
        }
        loops = Path(__file__).parent / "peers" / "agent_loops.py"
        ended = subprocess.run([python, "-P", loops, "default", *prompts], env=environment, check=False)
        print("Statuses:", dict(Counter(line["status"] for line in gateway.logged("call"))))
        if ended.returncode:
            raise TailraceError(f"a loop failed. The gateway refused {gateway.logged('refused')}")


if __name__ == "__main__":
    run_command(main)
