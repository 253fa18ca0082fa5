"""Of a large data set on the Hub, only the first files are read. The Hub here is a mock on loopback."""

import http.server
import json
import threading

import pytest
from dry_runs import dry  # noqa: F401

pytestmark = pytest.mark.libraries
COMMIT = "1" * 40
FILES = [f"train-{number}.jsonl" for number in range(3)]
ROWS = "".join(json.dumps({"length": 1 + row % 7}) + "\n" for row in range(40)).encode()
SCRIPT = """
import datasets, sys, torch
rows = datasets.load_dataset("own/big", split="train")
print("rows", len(rows))
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader([torch.ones(row["length"] if sys.argv[1:] else 7, 8) for row in rows]):
    model(batch.cuda()).sum().backward()
    optimizer.step()
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path, body = self.path.partition("?")[0], None
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        listing = [{"type": "file", "path": name, "size": 600_000_000, "oid": name} for name in FILES]
        if path.endswith(tuple(FILES)) and "/resolve/" in path:
            self.server.read.add(path.rpartition("/")[2])
            body = ROWS
        elif path.endswith(f"/tree/{COMMIT}"):
            body = json.dumps(listing).encode()
        elif path.startswith("/api/datasets/own/big") and "/tree/" not in path:
            about = {"id": "own/big", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            body = json.dumps([] if "paths-info" in path else about).encode()
        self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{abs(hash(path))}"', "Content-Length": len(body or "")}
        for name, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body or b"")

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


def test_only_the_first_files_are_read_and_the_verdict_knows(dry):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.read = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        dry.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        dry.write("train.py", SCRIPT)
        alike, varying = (dry.report("--look-ahead", "30", "train.py", *words) for words in ([], ["vary"]))
        server.shutdown()
    assert server.read == {FILES[0]} and "rows 40" in alike["output"]
    assert "Of the 1.8 GB of own/big, the first 0.6 GB were read." in alike["assumptions"]
    assert (alike["verdict"], alike["run"]["seconds"], varying["verdict"]) == ("fits", None, "unsure")
