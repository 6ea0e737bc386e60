"""A stand-in for a peer's `/v1/completions`: `python scripted_server.py PORT BEHAVIOUR PID_FILE`."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HELPER_BYTES = 100 * 2**20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "scripted"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        proper = body["model"] == "scripted" and body["ignore_eos"] and body["temperature"] == 0
        self.send_response(200 if proper and sys.argv[2] != "refuses" else 400)
        self.end_headers()
        tokens = body["max_tokens"] - (sys.argv[2] == "stops-early")
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": tokens}
        events = [{"choices": [{"text": "a" * (place % 2)}]} for place in range(tokens)]
        events += [{"choices": [{"text": "", "finish_reason": "length"}]}, {"choices": [], "usage": usage}]
        for data in [*map(json.dumps, events), "[DONE]"]:
            self.wfile.write(f"data: {data}\n\n".encode())


if __name__ == "__main__":
    # Like vLLM's engine core, a second process holds the memory.
    hold = f"import signal; held = b'x' * {HELPER_BYTES}; print(flush=True); signal.pause()"
    helper = subprocess.Popen([sys.executable, "-c", hold], stdout=subprocess.PIPE, start_new_session=True)
    helper.stdout.readline()
    Path(sys.argv[3]).write_text(f"{os.getpid()} {helper.pid}")
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
