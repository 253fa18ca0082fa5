"""--fake, and the downloads that are stood in for. Other people's readers check the files."""

import json

import pytest
from dry_runs import ORDINARY_USER, dry, sandbox  # noqa: F401

import dryfit

STEP = """
optimizer = torch.optim.SGD(model.cuda().parameters())
for _ in range(2):
    model(torch.ones(2, 3, 64, 64, device="cuda")).sum().backward()
    optimizer.step()
"""


def run(dry, script, *fakes, **how):
    dry.write("train.py", script)
    before = dry.files()
    report = dry.report("--network", "none", *(f"--fake={each}" for each in fakes), "train.py", **how)
    assert dry.files() == before
    return report


@pytest.mark.parametrize("before", [(), ORDINARY_USER])
def test_images_are_found_wherever_they_are_asked_for_and_only_in_the_run(sandbox, before):
    (sandbox.folder / "val").mkdir()
    script = """
    import glob, torchvision
    data = torchvision.datasets.ImageFolder("/no-such-folder/split=train")
    assert (len(data), len(data.classes), data[102][0].size, data[102][1]) == (103, 5, (50, 30), 4)
    (flat, _) = sorted(glob.glob("val/*.png"))
    assert torchvision.io.decode_image(flat).shape == (1, 9, 300)
    """
    first = "/no-such-folder/split=train=images:count=103,size=3x30x50,classes=5"
    report = run(sandbox, script, first, "val/=images:count=2,classes=0,size=1x9x300,suffix=png", before=before)
    assert "Made up: /no-such-folder/split=train holds 103 images of 3x30x50 in 5 classes." in report["assumptions"]
    assert not list((sandbox.folder / "val").iterdir()) and not report["files"]["held_back"]


def test_a_link_to_data_on_another_machine_leads_to_the_made_up_files(sandbox):
    (sandbox.folder / "data").symlink_to("/no-such-scratch/sets")
    run(sandbox, "assert len(open('data/rows.txt').readlines()) == 1000", "data/rows.txt=text")


def test_a_million_images_are_a_few_thousand_links(dry):
    script = """
    import os
    assert sum(len(os.listdir(each)) for each in os.scandir("data")) == 1_281_167
    assert sum(len(files) for _, _, files in os.walk("data")) < 3000
    """
    run(dry, script, "data=images:count=1281167,classes=1000")


def test_text_has_its_length_in_tokens(dry):
    script = """
    import csv, json
    words = lambda *texts: sum(len(text.split()) for text in texts)
    rows = lambda path: list(map(json.loads, open(path)))
    assert [words(line) for line in open("a.txt")] == [2048] * 3
    assert len({row["text"] for row in rows("b/train.jsonl")}) == 1000
    assert [words(*(turn["content"] for turn in row["messages"])) for row in json.load(open("c.json"))] == [101] * 2
    assert [words(*row.values()) for row in [*rows("d.jsonl"), *csv.DictReader(open("e.csv"))]] == [512, 512]
    """
    fakes = "a.txt=text:count=3,tokens=2048 b=text c.json=chat:count=2,tokens=101"
    run(dry, script, *fakes.split(), "d.jsonl=instructions:count=1", "e.csv=instructions:count=1")


def test_tokens_are_read_as_nanogpt_numpy_and_megatron_read_them(dry):
    script = """
    import numpy, struct
    ids = numpy.memmap("owt/val.bin", numpy.uint16, "r")
    assert len(ids) == 9e9 and 10 <= ids[:1000].min() < ids[:1000].max() < 60
    array = numpy.load("ids.npy")
    assert (array.shape, array.dtype) == ((35,), "int64")
    index = open("text.idx", "rb").read()
    assert struct.unpack("<9sQBQQ2i2q3q", index) == (b"MMIDIDX\\0\\0", 1, 4, 2, 3, 6, 6, 0, 24, 0, 1, 2)
    """
    fakes = "owt=tokens:count=9000,tokens=1M ids.npy=tokens:count=5,tokens=7,dtype=int64"
    run(dry, script, *fakes.split(), "text.bin=tokens:count=2,tokens=6,dtype=int32")


LOADERS = """
import safetensors.torch, torch, torchvision
model = torchvision.models.resnet18()
model.load_state_dict(safetensors.torch.load_file("a.safetensors"))
model.load_state_dict({key.removeprefix("module."): value for key, value in torch.load("b/shard-2.pt").items()})
saved = torch.load("last.ckpt", map_location="cuda")
saved["state_dict"].update({"fc.bias": torch.ones(1000, device="cuda")})
model.load_state_dict(saved["state_dict"])
torch.optim.SGD(model.parameters()).load_state_dict(saved["optimizer"])
print("resumed", saved["epoch"] + 1)
"""


def test_weights_fit_the_model_and_take_the_room_of_real_ones(dry):
    dry.write("b/config.json", "{}")
    made_up = run(dry, LOADERS + STEP, "a.safetensors=weights", "b=weights", "last.ckpt=weights")
    write = """
import safetensors.torch, torch, torchvision
model = torchvision.models.resnet18()
safetensors.torch.save_file(model.state_dict(), "a.safetensors")
torch.save(model.state_dict(), "b/shard-2.pt")
optimizer = torch.optim.SGD(model.parameters()).state_dict()
torch.save({"state_dict": model.state_dict(), "optimizer": optimizer, "epoch": 0}, "last.ckpt")
"""
    real = run(dry, write + LOADERS + STEP)
    assert made_up["memory"]["peak_allocated_bytes"] == real["memory"]["peak_allocated_bytes"]
    assert made_up["verdict"] == "fits" and "resumed 1" in made_up["output"]


def test_torchvisions_data_sets_and_weights_are_not_downloaded(dry):
    dry.environment["TORCH_HOME"] = str(dry.folder / "torch")
    script = """
import torch, torchvision
from torchvision import datasets, transforms
for data, rows, shape in [
    (datasets.CIFAR100("data", download=True, transform=transforms.ToTensor()), 50_000, (3, 32, 32)),
    (datasets.FashionMNIST("data", False, transforms.ToTensor(), download=True), 10_000, (1, 28, 28)),
    (datasets.SVHN("data", "test", transforms.ToTensor(), download=True), 26_032, (3, 32, 32)),
    (datasets.STL10("data", transform=transforms.ToTensor(), download=True), 5_000, (3, 96, 96)),
    (datasets.Food101("data", transform=transforms.ToTensor(), download=True), 75_750, (3, 512, 512)),
    (datasets.ImageNet("data", "val", transform=transforms.ToTensor()), 50_000, (3, 375, 500)),
]:
    assert (len(data), data[rows - 1][0].shape, data[9][1]) == (rows, shape, 9)
model = torchvision.models.resnet50(weights="DEFAULT")
"""
    report = run(dry, script + STEP)
    assert (report["verdict"], report["model"]["parameters"], report["outside"]) == ("fits", 25_557_032, [])
    assert "Food101 is not here" in " ".join(report["assumptions"])


def test_a_loader_starts_no_more_workers_than_the_host_has_cores(dry):
    script = """
    import multiprocessing, os, torch
    loader = torch.utils.data.DataLoader(range(1000), num_workers=500)
    batches = iter(loader)
    assert (len(multiprocessing.active_children()), loader.num_workers) == (len(os.sched_getaffinity(0)), 500)
    assert len(list(batches)) == 1000
    """
    run(dry, script)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("import torchvision; torchvision.datasets.ImageFolder('my data/train')", "--fake 'my data/train=images'"),
        ("import numpy; numpy.memmap('data/train.bin', mode='r')", "--fake data/train.bin=tokens"),
        ("raise ValueError('The file out/last.pth does not exist.')", "--fake out/last.pth=weights"),
        ("open('rows.jsonl')", "--fake rows.jsonl=text"),
        ("open('config.yaml')", None),
        ("import ctypes; ctypes.CDLL('/no/such/libfast.so')", None),
    ],
)
def test_a_missing_file_gets_the_option_that_would_supply_it(dry, line, advice):
    warnings = " ".join(run(dry, line, status=1)["warnings"])
    assert advice in warnings if advice else "--fake" not in warnings


@pytest.mark.parametrize(
    ("fakes", "problem"),
    [
        ("data", "PATH=KIND"),
        ("=images", "PATH=KIND"),
        ("data=imgaes", "Did you mean images?"),
        ("data=text:size=3", "no size of text"),
        ("data=images:count=0", "count must be between"),
        ("data=images:count=lots", "lots"),
        ("data=images:size=224x224", "3xHxW"),
        ("data=text:count=100M,tokens=2048", "Lower count"),
        ("data.parquet=text", "writes no text as .parquet"),
        ("real=images", "already holds real files"),
        ("real=weights", "already holds real files"),
        ("real/model.pt=weights", "already holds real files"),
        ("real/model.pt/x=text", "is no folder"),
        ("data=text data/val=images", "overlaps with data"),
    ],
)
def test_a_wrong_fake_is_refused_with_its_reason(dry, monkeypatch, fakes, problem):
    dry.write("real/model.pt", json.dumps("mine"))
    dry.write("train.py", "")
    monkeypatch.chdir(dry.folder)
    with pytest.raises(dryfit.UsageError, match=problem.replace("?", r"\?")):
        dryfit.run("train.py", fake=fakes.split())
