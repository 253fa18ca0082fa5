"""Following a script to its end. The right figures follow from the scripts' sizes, by arithmetic."""

import re

import pytest
from conftest import ROOT
from dry_runs import dry  # noqa: F401
from looking_ahead import FIRST_LINE, MIB, START, look  # noqa: F401

ROWS = """
lengths = [2 + row % 7 for row in range(4000)]
lengths[3001] = 1000
pad = lambda rows: torch.ones(len(rows), max(rows), 1)
"""


def peak(estimate):
    return estimate.memory.peak_allocated_bytes // MIB


@pytest.mark.parametrize("options", ["", "shuffle=True, drop_last=True"])
def test_a_shortened_run_meets_its_largest_batch(look, options):
    loop = f"data = DataLoader(lengths, 4, collate_fn=pad, {options})\nfor _ in range(50):\n  for x in data: train(x)"
    estimate = look(ROWS + loop, seconds=2)
    assert estimate.verdict == "fits" and 8000 <= peak(estimate) < 8100
    assert estimate.flops.forward <= 2 * 2 * 4 * 8 * (1 << 18)  # They are those of an ordinary batch.
    assert re.search(r"of 50,00\d steps", estimate.covered) and "all 1,000 batches" in estimate.covered
    assert "loops that were shortened" in estimate.covered and not estimate.run.reached_end


def test_a_failure_is_placed_at_its_step(look):
    estimate = look(ROWS + "for x in DataLoader(lengths, 8, collate_fn=pad): train(x)")
    assert estimate.verdict == "does-not-fit" and f"ran out after step {3001 // 8}." in estimate.covered


@pytest.mark.parametrize(
    "loop",
    [
        "batches = iter(DataLoader(lengths, 4, collate_fn=pad))\nfor step in range(900): train(next(batches))",
        """
class Stream(torch.utils.data.IterableDataset):
    __iter__ = lambda self: iter(lengths)
for x in DataLoader(Stream(), 4, collate_fn=pad): train(x)""",
        """
for texts in DataLoader(["a" * length for length in lengths], 4): train(pad([len(text) for text in texts]))""",
    ],
    ids=["next", "stream", "texts"],
)
def test_the_largest_batch_is_found_however_the_data_is_read(look, loop):
    estimate = look(ROWS + loop)
    assert estimate.verdict == "fits" and 8000 <= peak(estimate) < 8100


def test_a_long_row_in_a_short_last_batch_is_in_a_full_one_next_time(look, monkeypatch):
    monkeypatch.setattr("dryfit._agent.following.loaders._VARYING_ROWS_READ_AGAIN", 0)
    loop = """
order = [*range(2601, 3002)]
data = DataLoader(lengths, 4, sampler=order, collate_fn=pad)
for epoch in range(3):
    for x in data: train(x)
    order.reverse()"""
    assert 8000 <= peak(look(ROWS + loop)) < 8100


def test_later_passes_are_served_unless_the_data_has_changed(look, monkeypatch):
    monkeypatch.setattr("dryfit._agent.following.loaders._ROWS_READ_AGAIN", 0)
    body = """
    class Rows:
        length, reads = 1, 0
        __len__ = lambda self: 200
        def __getitem__(self, row): self.reads += 1; return torch.ones(self.length, 1)
    data = DataLoader(rows := Rows(), 4)
    for epoch in range(20):
        if epoch == 15: rows.length = 100
        for _, x in zip([0] * 50, data): train(x)
    """
    estimate = look(body)
    assert (estimate.run.steps, peak(estimate) // 100) == (1000, 8) and 400 <= look.names["rows"].reads < 500


def test_a_run_that_ends_early_does_not_meet_the_rest_of_its_data(look):
    estimate = look(ROWS + "for step, x in zip(range(600), DataLoader(lengths, 4, collate_fn=pad)): train(x)")
    assert estimate.verdict == "fits" and peak(estimate) < 200


def test_data_that_cannot_be_read_in_time_is_a_doubt(look):
    body = "for x in DataLoader(range(10**6), 4, collate_fn=lambda r: torch.ones(1, 1 + r[0] // 8, 1)): train(x)"
    estimate = look(body, seconds=0.3)
    assert estimate.verdict == "unsure" and "of 250,000 batches were read" in " ".join(estimate.warnings)


def test_sizes_that_still_grow_are_a_doubt(look):
    estimate = look("for step in range(10**6): train(torch.ones(1 + round(step**0.5), 1))", seconds=0.1)
    assert estimate.verdict == "unsure" and "sizes were still changing" in " ".join(estimate.warnings)


def test_a_pass_that_does_not_use_the_gpu_is_whole(look):
    look("count = sum(len(x) for x in DataLoader(torch.ones(3000, 1)))\nfor _ in range(2): train()", seconds=0.01)
    assert look.names["count"] == 3000


EPOCHS = """
loader, held_out = (DataLoader(torch.ones(rows, 1), 4) for rows in (2000, 800))
def validate():
    model.eval()
    with torch.no_grad():
        return [KEPT for x in held_out]
for epoch in range(90):
    for x in loader: train(x)
    if epoch % 60 == 59: validate()
"""


def test_late_validation_is_reached_and_what_it_keeps_is_followed(look):
    sound = look(EPOCHS.replace("KEPT", "model(x.cuda()).sum()"), seconds=2)
    assert (sound.verdict, sound.findings) == ("fits", []) and "validation" in sound.covered
    greedy = look(EPOCHS.replace("KEPT", "model[0](x.cuda().repeat(32, 1))"), seconds=2)
    assert greedy.verdict == "does-not-fit" and "ran out in validation" in greedy.covered
    assert [(each.kind, each.source) for each in greedy.findings] == [("growth", f"train1.py:{FIRST_LINE + 5}")]


LARGE = "def large(): model(torch.ones(20000, 1).cuda())\n"
WAITS = {
    "branch": "if step == WHEN: large()",
    "flag": "due = step % 10**9 == WHEN\n    if due: large()",
    "function": "due = is_due(step)\n    if due: large()",
    "attribute": "model.due = step > WHEN\n    if model.due: large()",
    "switch": "due = False\n    if step == WHEN: due = True\n    if due: large()",
    "far": "if step == WHEN: " + "large(); " * 100,
    "import": "if step == WHEN: from __main__ import large as late; late()",
    "size": "train(torch.ones(4 + 20000 * (step // WHEN), 1))",
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_slow_host_gives_unsure_and_never_the_opposite(look, wait):
    body = f"{LARGE}def is_due(n): return n == WHEN\nstep = 0\nwhile True:\n    train(); step += 1\n    {WAITS[wait]}"
    assert look(body.replace("WHEN", "700")).verdict == "does-not-fit"
    slow = look(body.replace("WHEN", "700"), seconds=0.1)
    assert slow.verdict == "unsure" and re.search(r"at train1.py:1[678] was not reached", slow.warnings[0])


def test_a_test_that_was_seen_only_once_is_not_settled(look):
    body = f"{LARGE}epoch = 0\nwhile True:\n    for _ in [0] * 100: train()\n    epoch += 1\n    if epoch == 9: large()"
    assert {look(body, seconds=seconds / 100).verdict for seconds in range(6, 20)} == {"unsure"}


@pytest.mark.parametrize(
    "rest",
    [
        "pass",
        "if step % 10**7 == 0: print(step)",
        "if WANTED and step > 10**7: large()",
        "if step == 0: large()",
        "rate = decayed(step)",
        "if step % EVERY != 0: large()",
        "max(step, WANTED and large())",
        "place = step % 5\n    if place > 7: large()",
    ],
)
def test_an_endless_loop_fits_if_nothing_in_it_waits(look, rest):
    body = f"{LARGE}def decayed(n): return 0.1 if n < 10**7 else 0.0\n"
    body += f"WANTED, EVERY, step = False, 1, 0\nwhile True:\n    train(); step += 1\n    {rest}"
    estimate = look(body, seconds=0.5)
    assert estimate.verdict == "fits" and "Not seen: the rest of the script" in estimate.covered
    assert estimate.run.seconds is None


def test_a_script_that_makes_up_for_a_short_pass_has_no_known_length(look):
    body = """
    data = DataLoader(torch.ones(4000, 1), 4)
    batches = itertools.chain.from_iterable(itertools.repeat(data, 100))
    for x in batches: train(x)
    """
    estimate = look("    import itertools" + body, seconds=2)
    assert "parts of loops that were shortened" in estimate.covered and estimate.run.seconds is None


def test_code_that_holds_its_own_variables_is_not_disturbed(look):
    body = """
    def scaled(step, factor=2):
        names = locals()
        more = step + 1
        return names["factor"]
    step = 0
    while True: train(); step += scaled(step + 1)
    """
    assert look(body, seconds=0.2).verdict == "fits"


def test_unfreezing_in_a_late_epoch_is_met(look):
    body = """
    model.append(nn.Linear(1, 1 << 28, bias=False, device="cuda").requires_grad_(False))
    data = DataLoader(torch.ones(4000, 1), 4)
    for epoch in range(100):
        if epoch == 70: model.requires_grad_()
        for x in data: train(x)
    """
    estimate = look(body, gpu="a100-80gb", seconds=4)
    assert estimate.verdict == "fits" and estimate.model.trainable_parameters > 1 << 28


def test_growth_is_followed_to_the_limit_and_a_projection_is_a_doubt(look):
    body = "kept = []\nfor step in range(10**6):\n    train(); kept.append(mebibytes(8))"
    followed, projected = look(body), look(body, seconds=0.1)
    assert (followed.verdict, projected.verdict) == ("does-not-fit", "unsure")
    assert [each.kind for each in followed.findings] == [each.kind for each in projected.findings] == ["growth"]
    full_at = int(re.search(r"full near step ([\d,]+) of 1,000,000", projected.projection)[1].replace(",", ""))
    assert full_at == pytest.approx(followed.run.steps, rel=0.25)  # Blocks of 8 MiB leave a fifth of a segment.


@pytest.mark.parametrize(
    "body",
    [
        "kept = []\nfor _ in range(10**6): train(); kept = [*kept[-300:], mebibytes(1)]",
        """
for epoch in range(3):
    kept = []
    for x in DataLoader(torch.ones(8000, 1), 4): train(x); kept.append(mebibytes(1))""",
    ],
    ids=["bounded", "emptied"],
)
def test_growth_that_stops_is_not_projected_further(look, body):
    estimate = look(body, seconds=5)
    assert estimate.verdict == "fits" and estimate.memory.least_card_bytes < 2400 * MIB


@pytest.mark.parametrize("kept", ["weight.grad", "weight.grad.view(-1)"])
def test_gradients_that_are_kept_late_are_counted(look, kept):
    body = f"""
    deep = nn.Sequential(*(nn.Linear(512, 512) for _ in range(100))).cuda()
    update, kept = torch.optim.SGD(deep.parameters()), []
    for step in range(110):
        deep(torch.ones(1, 512).cuda()).sum().backward(); update.step()
        if step >= 100: kept += [{kept} for weight in deep.parameters()]
        update.zero_grad()
    """
    assert peak(look(body)) // 100 == 11


def test_watching_the_loops_keeps_no_tensor_alive(look):
    body = """
    def main(step=0):
        while True:
            block = mebibytes(1000); train(); step += block.numel() > 0; del block
    main()
    """
    assert peak(look(body, seconds=0.2)) < 1100


def test_the_time_is_the_mean_of_the_batches_and_the_run_has_its_evaluations(look):
    def times(sizes, evaluations=0):
        return look(f"""
        for step in range(200): train(torch.ones({sizes}[step % 2], 1))
        with torch.no_grad():
            for _ in range({evaluations}): model(torch.ones(1000, 1).cuda())
        """)  # fmt: skip

    small, large, mixed, evaluated = times([100] * 2), times([900] * 2), times([100, 900]), times([100, 900], 100)
    assert mixed.time.step_seconds == pytest.approx((small.time.step_seconds + large.time.step_seconds) / 2, rel=0.03)
    assert mixed.run.seconds == pytest.approx(200 * mixed.time.step_seconds, rel=0.03)
    assert evaluated.time.step_seconds == pytest.approx(mixed.time.step_seconds, rel=0.01)
    assert evaluated.run.seconds > mixed.run.seconds + 100 * large.time.step_seconds / 10


LOOPS = {
    "gan": """
critic = nn.Sequential(nn.Linear(1, 1 << 16), nn.ReLU(), nn.Linear(1 << 16, 1)).cuda()
other = torch.optim.Adam(critic.parameters())
def step(rows):
    fake = model(torch.ones(rows, 1).cuda())
    other.zero_grad(); critic(fake.detach()).mean().backward(); other.step()
    optimizer.zero_grad(); critic(fake).mean().backward(); optimizer.step()""",
    "by-hand": """
def step(rows):
    model.zero_grad(); model(torch.ones(rows, 1).cuda()).sum().backward()
    for weight in model.parameters(): weight.data.add_(weight.grad, alpha=-0.1)""",
    "penalty": """
def step(rows):
    x = torch.ones(rows, 1, device="cuda", requires_grad=True)
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward(); optimizer.step(); optimizer.zero_grad()""",
    "hook": """
seen = []
model[0].register_forward_hook(lambda *all: seen.append(all[2]))
def step(rows):
    model(torch.ones(rows, 1).cuda()).sum().add(seen.pop().sum()).backward()
    optimizer.step(); optimizer.zero_grad()""",
    "checkpointed": """
from torch.utils.checkpoint import checkpoint
def step(rows):
    checkpoint(model, torch.ones(rows, 1).cuda(), use_reentrant=False).sum().backward()
    optimizer.step(); optimizer.zero_grad()""",
    "reentrant": """
import functools
from torch.utils.checkpoint import checkpoint
class Block(nn.Module):
    def __init__(self): super().__init__(); self.inner = model
    def forward(self, x):
        self.lengths = torch.ones(3, device="cuda")  # A cache that each call replaces.
        scaled = functools.partial(lambda scale, x: self.inner(x) * scale.sum(), torch.ones(1 << 20, device="cuda"))
        return checkpoint(scaled, (x + 1).requires_grad_(), use_reentrant=True).sum()
block = Block()
def step(rows):
    loss = block(torch.ones(rows, 1).cuda()); loss.backward(); optimizer.step(); optimizer.zero_grad()""",
    "generate": """
import transformers
config = transformers.LlamaConfig(vocab_size=99, hidden_size=64, num_hidden_layers=1)
llama = transformers.LlamaForCausalLM(config).cuda()
def step(rows):
    train(); llama.generate(torch.ones(rows, 64, dtype=torch.long).cuda(), max_new_tokens=3)""",
}
SHARDED = """
import torch.distributed as dist
from torch.distributed import fsdp
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=4)
model = WRAPPED
optimizer = torch.optim.AdamW(model.parameters())
def step(rows):
    train(torch.ones(rows, 1))
    if rows > 4: model.state_dict(); dist.destroy_process_group()"""
JOBS = {
    "ddp": "nn.parallel.DistributedDataParallel(model)",
    "fsdp1": "fsdp.FullyShardedDataParallel(model)",
    "fsdp2": "fsdp.fully_shard(model)",
}


@pytest.mark.parametrize("name", [*LOOPS, *JOBS])
def test_each_kind_of_loop_agrees_with_running_every_step(look, name):
    body = (LOOPS.get(name) or SHARDED.replace("WRAPPED", JOBS[name])) + "\nfor _ in range(80): step(4)\nstep(100)"
    followed, whole = (look(body, steps=steps, world_size=4 if name in JOBS else 1) for steps in (3, None))
    assert (followed.verdict, followed.run.steps) == ("fits", whole.run.steps)
    assert followed.memory.peak_reserved_bytes == pytest.approx(whole.memory.peak_reserved_bytes, rel=0.02)
    assert followed.run.seconds == pytest.approx(whole.run.seconds, rel=0.1)
    assert followed.run.whole_steps < 40


TRAINER = """
import transformers
class Net(nn.Module):
    def __init__(self): super().__init__(); self.layers = model
    def forward(self, x, labels=None): return {"loss": self.layers(x).sum(), "logits": self.layers[0](x)}
rows = lambda count: [{"x": torch.ones(1), "labels": 0}] * count
arguments = transformers.TrainingArguments(
    "out", gradient_accumulation_steps=3, report_to=[], disable_tqdm=True, save_strategy="no", SETTINGS)
trainer = transformers.Trainer(Net(), arguments, train_dataset=rows(5000), eval_dataset=rows(2400), METRICS)
trainer.train()
AFTERWARDS
"""


@pytest.mark.parametrize(
    ("settings", "metrics", "afterwards", "verdict"),
    [
        ("eval_strategy='steps', eval_steps=500", "", "", "fits"),
        ("eval_strategy='steps', eval_steps=500", "compute_metrics=print", "", "does-not-fit"),
        ("num_train_epochs=50", "compute_metrics=print", "trainer.evaluate()", "does-not-fit"),
    ],
)
def test_the_trainer_evaluates(look, settings, metrics, afterwards, verdict):
    script = TRAINER.replace("SETTINGS", settings).replace("METRICS", metrics).replace("AFTERWARDS", afterwards)
    estimate = look(script, memory="2GiB", seconds=3)
    assert estimate.verdict == verdict and "validation" in estimate.covered
    assert ["eval_accumulation_steps" in each.advice for each in estimate.findings] == [True] * bool(metrics)


@pytest.mark.parametrize(("rows", "seconds", "verdict"), [(400, 60, "does-not-fit"), (10**6, 0.3, "unsure")])
def test_lightning_validates_or_is_in_doubt(look, rows, seconds, verdict):
    body = f"""
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self): super().__init__(); self.layers = model
        def training_step(self, x): return self.layers(x).sum()
        def validation_step(self, x): self.log("loss", self.layers(x).sum()); mebibytes(30000 * bool(self.global_step))
        def configure_optimizers(self): return optimizer
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(max_epochs=3, check_val_every_n_epoch=3, **quiet)
    trainer.fit(Task(), *(DataLoader(torch.ones({rows}, 1), 4) for _ in range(2)))
    """
    assert look(body, seconds=seconds).verdict == verdict


@pytest.mark.parametrize("failure", ["[][0]", "import sys; sys.exit(3)"])
def test_a_failure_after_a_shortened_loop_is_a_doubt(dry, failure):
    dry.write("train.py", f"{START}for _ in range(10**7): train()\nopen('log', 'w').close()\n{failure}")
    report = dry.report("--look-ahead", "20", "--gpu", "t4", "train.py")
    assert report["verdict"] == "unsure" and "failed after dryfit had shortened" in report["warnings"][0]
    assert dry.names(report["files"]["held_back"]) == {"log"}


def test_the_example_gets_a_plain_fits(dry):
    report = dry.report("--look-ahead", "120", ROOT / "examples" / "scripts" / "plain_loop.py", "--batch", "2")
    assert (report["verdict"], report["findings"]) == ("fits", []) and "validation" in report["covered"]


@pytest.mark.parametrize("seconds", [0.2, 0.3, 0.4, 0.6])
def test_a_hurried_run_knows_its_length(look, seconds):
    body = f"""{LARGE}data = DataLoader(torch.ones(80, 1), 4)
for epoch in range(100):
    for x in data: train(x)
    if epoch == 10**6: large()"""
    steps = re.search(r"of ([\d,]+) steps", look(body, seconds=seconds).covered)[1]
    assert int(steps.replace(",", "")) == pytest.approx(2000, rel=0.1)
