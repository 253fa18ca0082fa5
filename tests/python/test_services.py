"""A dry run downloads no weights and writes to no service. The services here are a server of our own on loopback."""

import hashlib
import http.server
import json
import math
import re
import struct
import threading

import pytest
import safetensors.torch
import torch
from conftest import ROOT
from dry_runs import dry  # noqa: F401
from trackers import require_tracker

from dryfit._libraries.safetensors import hollow

CONFIG = (ROOT / "examples/configs/llama3-8b.json").read_bytes()
PARAMETERS = 8_030_261_248


def llama_checkpoint():
    """The start of Llama-3-8B's safetensors file, and its whole size."""
    layer = {"input_layernorm": [4096], "post_attention_layernorm": [4096], "mlp.down_proj": [4096, 14336]}
    layer |= {f"mlp.{name}_proj": [14336, 4096] for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": [1024 if name in "kv" else 4096, 4096] for name in "qkvo"}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(32) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": [128256, 4096], "lm_head": [128256, 4096], "model.norm": [4096]}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        header[f"{name}.weight"] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text, 8 + len(text) + end


class Service(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append((self.command, self.path))
        start, size = self.server.files.get(self.path.rpartition("/")[2], (b"", 0))
        part = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        self.send_response(404 if not size else 206 if part else 200)
        size = int(part[1]) + 1 if part else size
        headers = {"Content-Length": size, "X-Repo-Commit": "1" * 40, "ETag": hashlib.sha1(start).hexdigest()}
        for name, value in (headers | ({} if size else {"X-Error-Code": "EntryNotFound"})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_asked_for += size
            self.wfile.write(start[:size])

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def service(dry):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service)
    server.requests, server.bytes_asked_for = [], 0
    server.files = {"config.json": (CONFIG, len(CONFIG)), "model.safetensors": llama_checkpoint()}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    addresses = ["SERVICE", "HF_ENDPOINT", "WANDB_BASE_URL", "COMET_URL_OVERRIDE", "MLFLOW_TRACKING_URI"]
    addresses += ["CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST", "SWANLAB_API_HOST", "SWANLAB_WEB_HOST"]
    # Whatever else a library may call goes to the same server, as its proxy.
    addresses += ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"]
    dry.environment |= dict.fromkeys(addresses, url) | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    dry.environment |= {"HF_TOKEN": "test", "HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": "60"}
    yield server
    server.shutdown()


@pytest.mark.oldest
def test_an_8b_model_loads_from_headers_or_a_configuration_and_nothing_is_pushed(dry, service, tmp_path):
    program = """
    import huggingface_hub, torch, transformers
    for source in ("own/llama", "folder"):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, torch_dtype=torch.bfloat16)
        print("loaded", model.num_parameters(), model.dtype)
    transformers.Trainer(model, transformers.TrainingArguments("out", push_to_hub=True, report_to=[]))
    print(huggingface_hub.upload_file(path_or_fileobj=b"1", path_in_repo="a", repo_id="own/llama").oid)
    huggingface_hub.HfApi().move_repo("own/llama", "own/other")
    huggingface_hub.delete_repo("own/llama")
    if hasattr(huggingface_hub, "upload_large_folder"):
        huggingface_hub.upload_large_folder("own/llama", "folder", repo_type="model")
    """
    dry.write("train.py", program)
    dry.write("folder/config.json", CONFIG.decode())
    report = dry.report("train.py")
    assert report["output"].count(f"loaded {PARAMETERS} torch.bfloat16") == 2 and report["warnings"] == []
    assert report["memory"]["peak_allocated_bytes"] == pytest.approx(2 * PARAMETERS, rel=1e-4)
    assumed = " ".join(report["assumptions"])
    assert all(
        text in assumed for text in ("No weights were downloaded", "folder has no weights", "Nothing was written")
    )
    assert {method for method, _ in service.requests} == {"GET", "HEAD"} and service.bytes_asked_for < 100_000
    assert sum(path.lstat().st_blocks * 512 for path in tmp_path.rglob("*")) < 20e6


@pytest.mark.oldest
def test_the_trainer_trains_saves_and_pushes_nothing(dry, service):
    program = """
    import torch, transformers
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.LlamaConfig(vocab_size=1000, tie_word_embeddings=True, **sizes).save_pretrained("folder")
    model = transformers.AutoModelForCausalLM.from_pretrained("folder")
    rows = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 16
    arguments = transformers.TrainingArguments("out", max_steps=2, save_steps=1, hub_model_id="own/m", report_to=[])
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.push_to_hub()
    model.push_to_hub("own/m")
    print("again", transformers.AutoModelForCausalLM.from_pretrained("out").num_parameters())
    """
    dry.write("train.py", program)
    report = dry.report("--steps", "all", "train.py")
    parameters = 4 * 256**2 + 3 * 256 * 512 + 1003 * 256
    assert report["model"]["parameters"] == parameters and f"again {parameters}" in report["output"]
    assert len(report["memory"]["step_peaks_bytes"]) == 2 and report["warnings"] == []
    assert {method for method, _ in service.requests} <= {"GET", "HEAD"}


@pytest.mark.oldest
def test_data_keeps_its_values_wherever_it_is_stored(dry, service):
    small = safetensors.torch.save({"lengths": torch.full((1 << 17,), 3.0)})
    service.files = dict.fromkeys(("model.safetensors", "lengths.safetensors"), (small, len(small)))
    data = {"lengths": torch.full((1 << 17,), 5.0), "features": torch.zeros(1 << 24)}
    safetensors.torch.save_file(data, dry.folder / "data.safetensors")
    torch.save(data | {"model": {"layer.weight": torch.full((1 << 17,), 7.0)}}, dry.folder / "data.pt")
    program = """
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    files = [hf_hub_download("own/data", "model.safetensors", repo_type="dataset")]
    files += [hf_hub_download("own/model", "lengths.safetensors", local_dir="here"), "data.safetensors"]
    sets = [*map(load_file, files), load_file("data.safetensors", "cuda"), torch.load("data.pt")]
    gibibytes = [int(each["lengths"].max()) for each in sets]
    print("read", gibibytes, sets[-1]["model"]["layer.weight"].max().item() == 7)
    torch.empty(sum(gibibytes) << 30, dtype=torch.uint8, device="cuda")
    """
    dry.write("train.py", program)
    done = dry("--json", "--gpu", "t4", "train.py")
    assert "read [3, 3, 5, 5, 5] False" in done.stderr  # Only the weight was left without contents.
    assert json.loads(done.stdout)["fits"] is False


def test_a_file_without_weights_says_so_when_it_is_opened(dry):
    header = {"scales": {"dtype": "F8_E8M0", "shape": [4], "data_offsets": [0, 4]}}
    hollow.write(
        dry.folder / "a.safetensors", header | {"w": {"dtype": "F4", "shape": [2, 8], "data_offsets": [4, 12]}}
    )
    dry.write(
        "load.py", "from safetensors.torch import load_file\nprint(load_file('a.safetensors', 'cuda')['w'].shape)"
    )
    report = dry.report("load.py")
    assert "torch.Size([2, 4])" in report["output"] and hollow.NOT_DOWNLOADED in report["assumptions"]


TRACKERS = {
    "wandb": "wandb.login(key='0' * 40); wandb.init(project='p', mode='online').log({'loss': 1}); wandb.finish()",
    "comet_ml": """
        comet_ml.Experiment(api_key='key').log_metric('loss', 1)
        comet_ml.start(api_key='key', online=True, mode='create').log_metric('loss', 1)""",
    "mlflow": """
        mlflow.set_tracking_uri(os.environ['SERVICE']); mlflow.set_experiment('e')
        with mlflow.start_run() as run:
            mlflow.log_metric('loss', 1); mlflow.log_text('text', 'a.txt')
        assert mlflow.MlflowClient(os.environ['SERVICE']).get_run(run.info.run_id).data.metrics == {'loss': 1}""",
    "trackio": """
        os.environ['TRACKIO_SPACE_ID'] = 'own/other'
        trackio.init('p', space_id='own/space', webhook_url=os.environ['SERVICE']); trackio.log({'loss': 1})
        trackio.alert('title'); trackio.finish()""",
    "swanlab": "swanlab.init(project='p', mode='online'); swanlab.log({'loss': 1}); swanlab.finish()",
    "clearml": "clearml.Task.init('p', 't').get_logger().report_scalar('loss', 'train', 1, 0)",
    "neptune": "run = neptune.init_run(project='own/p', mode='async'); run['loss'] = 1; run.stop()",
}


@pytest.mark.libraries
@pytest.mark.parametrize("tracker", TRACKERS)
def test_a_tracker_that_is_told_to_go_online_does_not(dry, service, tracker):
    require_tracker(tracker)
    dry.write("train.py", f"import os, {tracker}\n" + TRACKERS[tracker].replace("\n        ", "\n"))
    report = dry.report("train.py")
    assert set(service.requests) <= {("GET", "/api/whoami-v2")}  # Trackio asks who is logged in.
    assert not report.get("outside")  # Nor did the gate have to keep anything in.
