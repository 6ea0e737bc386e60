"""A web server on loopback that serves images, well or badly, and notes who has called."""

import select
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PNG_START = b"\x89PNG\r\n\x1a\n"


class ImageHost(ThreadingHTTPServer):
    """`calls` has each request's path and headers, and `num_held` counts the replies that are kept open."""

    request_queue_size = 128

    def __init__(self, address="127.0.0.1", tls=None):
        super().__init__((address, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://{address}:{self.server_port}"
        self.replies, self.calls, self.num_connections = {}, [], 0
        self.held, self.is_closing = set(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.is_closing.set()
        self.shutdown()
        self.server_close()

    @property
    def num_held(self):
        return len(self.held)

    def serve(self, body=PNG_START, status=200, path=None, hold=False, **headers):
        """Returns the URL. With `hold`, the reply then drips bytes until the caller leaves."""
        path = path or f"/{len(self.replies)}?token=secret"
        length = {} if hold else {"content_length": len(body)}
        self.replies[path] = status, length | headers, body, hold
        return self.origin + path

    def verify_request(self, request, client_address):
        self.num_connections += 1
        return True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server
        host.calls.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        status, headers, body, hold = host.replies.get(self.path, (404, {}, b"", False))
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)
            if hold:
                host.held.add(self)
                while not (host.is_closing.is_set() or select.select([self.connection], [], [], 0.02)[0]):
                    self.wfile.write(b"\0")
        host.held.discard(self)

    def log_message(self, *arguments):
        pass
