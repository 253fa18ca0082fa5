"""Servers of the tests' own, on loopback, that remember what reached them."""

import contextlib
import http.server
import select
import socket
import ssl
import threading
import urllib.request

import pytest
import trustme


class Files(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, and "contents" for any other path. It is a proxy too, for loopback alone."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.requests.append((self.command, self.path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("http://localhost:"):
            contents = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.path).read()
        else:
            contents = self.server.files.get(self.path, b"contents")
        self.send_response(200)
        if callable(contents):
            kind, contents = contents(body)
            self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(contents))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else contents)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def do_CONNECT(self):
        self.server.requests.append((self.command, self.path))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            self.close_connection, others = True, {far: self.connection, self.connection: far}
            with contextlib.suppress(OSError):
                while chunk := (ready := select.select(list(others), [], [])[0][0]).recv(1 << 16):
                    others[ready].sendall(chunk)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path):
    """`serve("https")` gives a server with its `url`, and the file of its `authority`."""
    servers, authority = [], trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")

    def start(scheme="http"):
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files))
        server.handle_error = lambda *_: None
        if scheme == "https":
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("localhost", "127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.requests, server.files, server.authority = [], {}, str(tmp_path / "authority.pem")
        server.url = f"{scheme}://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
