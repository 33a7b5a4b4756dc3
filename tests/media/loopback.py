"""A web server on this machine that behaves, or misbehaves, as its path says."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        _, route, argument = [*self.path.split("/", 2), ""][:3]
        with suppress(OSError):
            getattr(self, f"route_{route}", self.route_missing)(unquote(argument))

    def log_message(self, *_):
        pass

    def head(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def repeat(self, data, pause):
        while not self.server.stopping.wait(pause):
            self.wfile.write(data)

    def route_file(self, name):
        self.head(Content_Length=len(self.server.files[name]), Content_Type="text/html")
        self.wfile.write(self.server.files[name])

    def route_together(self, name):
        self.server.barrier.wait(20)
        self.route_file(name)

    def route_missing(self, _):
        self.head(404)

    def route_redirect(self, target):
        self.head(302, Location=target)

    def route_wordy_redirect(self, target):
        self.route_redirect(target)
        self.repeat(b"x", 0.01)

    def route_loop(self, _):
        self.route_redirect("/loop")

    def route_silent(self, _):
        self.server.reached.set()
        self.server.stopping.wait()

    def route_slow_head(self, _):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
        self.repeat(b"x", 0.01)

    def route_slow_body(self, _):
        self.head()
        self.repeat(b"x", 0.01)

    def route_endless(self, _):
        self.head()
        self.repeat(bytes(2**16), 0)

    def route_announces(self, size):
        self.head(Content_Length=size)
        self.wfile.write(b"short")

    def route_garbage(self, _):
        self.wfile.write(b"\x00\xffnot http\r\n\r\n")


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Routes) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.files, server.requests = {"a": b"content"}, []
        server.stopping, server.reached = threading.Event(), threading.Event()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
            thread.join()
