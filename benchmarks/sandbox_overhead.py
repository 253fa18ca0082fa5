"""What each form of the sandbox adds to a command, and what the gate adds to a download from loopback."""

import functools
import http.server
import os
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import trustme

ROUNDS = 7
DOWNLOAD = bytes(200_000_000)
RUN = [sys.executable, "-m", "dryfit", "run"]
# With -I, Python opens no virtual GPU, so only the sandbox's own cost is left.
COMMANDS = {"python -c pass": [sys.executable, "-c", "pass"], "import torch": [sys.executable, "-Ic", "import torch"]}
CLIENTS = {
    "requests": "with requests.get(url, stream=True) as got: [file.write(part) for part in got.iter_content(1 << 20)]",
    "urllib": "urllib.request.urlretrieve(url, file.name)",
    "curl": "subprocess.run(['curl', '-fsS', url], stdout=file, check=True)",
}
TIMED = """import requests, subprocess, sys, time, urllib.request
url, file, start = sys.argv[1], open("download", "wb"), time.monotonic()
{}
print(time.monotonic() - start)"""


class Download(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(DOWNLOAD)))
        self.end_headers()
        self.wfile.write(DOWNLOAD)

    def log_message(self, *_: object) -> None:
        pass


def serve(scheme: str, authority: trustme.CA) -> str:
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Download)
    if scheme == "https":
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"{scheme}://127.0.0.1:{server.server_port}"


def wall_seconds(words: list[str], form: str = "") -> float:
    start = time.perf_counter()
    subprocess.run(words, env=os.environ | {"DRYFIT_SANDBOX": form}, capture_output=True, check=True)
    return time.perf_counter() - start


def printed_seconds(words: list[str]) -> float:
    return float(subprocess.check_output(words, stderr=subprocess.DEVNULL))


def compare(title: str, ways: dict[str, Callable[[], float]]) -> None:
    """The first way is the peer. They take turns, and the least of each counts."""
    rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    (peer_name, peer), *others = ((name, min(times[name] for times in rounds)) for name in ways)
    rest = (f"{name} {least:.3f} s ({least - peer:+.3f} s, {least / peer:.2f}x)" for name, least in others)
    print(f"{title:18}{peer_name} {peer:.3f} s", *rest, sep="; ")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        (authority := trustme.CA()).cert_pem.write_to_path(trusted := f"{folder}/authority.pem")
        os.environ.update(dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), trusted))
        os.environ["XDG_CACHE_HOME"] = folder
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        for title, words in COMMANDS.items():
            forms = {form: functools.partial(wall_seconds, [*RUN, *words], form) for form in ("overlay", "redirect")}
            compare(title, {"bare": functools.partial(wall_seconds, words), **forms})
        for scheme in ("http", "https"):
            url = serve(scheme, authority)
            for client, line in CLIENTS.items():
                words = [sys.executable, "-c", TIMED.format(line), url]
                ways = {name: [*RUN, "--network", name, *words] for name in ("open", "reads")}
                compare(f"{scheme}, {client}", {name: functools.partial(printed_seconds, ways[name]) for name in ways})


if __name__ == "__main__":
    main()
