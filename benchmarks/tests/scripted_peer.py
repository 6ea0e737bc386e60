"""A stand-in for a script of `benchmarks.peers`: `python -m benchmarks.tests.scripted_peer BEHAVIOUR`."""

import os
import sys

from benchmarks.peers.channel import serve

COMMAND = f"script '{sys.executable}' -m benchmarks.tests.scripted_peer"


def generates(question):
    return [
        {
            "deliveries": [0.5],
            "ended": 0.5,
            "prompt_tokens": len(job["prompt_token_ids"]),
            "output_tokens": job["max_tokens"],
        }
        for job in question["jobs"]
    ]


def embeds(texts):
    return [[1.0] * 384 for _ in texts]


def transcribes(question):
    return [f"heard in {question['language']}" for _ in question["paths"]]


def dies(question):
    sys.exit(f"telemetry is {'off' if os.environ.get('ORT_DISABLE_TELEMETRY') == '1' else 'on'}")


if __name__ == "__main__":
    serve(globals()[sys.argv[1]])
