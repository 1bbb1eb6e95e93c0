"""A server on loopback that takes webhooks."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextmanager
def receiving(answer=lambda document: 204):
    """Yield the server, which keeps each request's document in `posts`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.login = self.headers["Authorization"]
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(answer(server.posts[-1]))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.origin = [], f"http://127.0.0.1:{server.server_port}"
        server.url = f"{server.origin}/hush"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
