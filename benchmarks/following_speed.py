"""What a skipped step costs beside a whole one, how memory goes with the steps, and a long `Trainer` run on an 8B."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# os.times is not among the clocks that dryfit replaces.
TIMED = """
import os, resource, sys, torch
{imports}
start = os.times().elapsed
{body}
print("took", os.times().elapsed - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, file=sys.stderr)
"""
RESNET = """
model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
images, labels = torch.randn(64, 3, 224, 224, device="cuda"), torch.randint(1000, (64,), device="cuda")
start = os.times().elapsed
for _ in range(int(sys.argv[1])):
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
TRAINER = """
config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
rows = lambda count: [dict.fromkeys(("input_ids", "labels"), torch.ones(1024, dtype=torch.long))] * count
arguments = TrainingArguments(
    "out", max_steps=10_000, per_device_train_batch_size=1, per_device_eval_batch_size=1, bf16=True, report_to=[],
    eval_strategy="steps", eval_steps=1000, save_steps=2500, save_total_limit=1, logging_steps=100)
Trainer(model, arguments, train_dataset=rows(10_000), eval_dataset=rows(100)).train()
"""
TRANSFORMERS = "from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel, Trainer, TrainingArguments"


def run(imports: str, body: str, steps: int = 0, *options: str) -> tuple[float, int, dict[str, Any]]:
    """The seconds beyond the imports, the most host memory in MiB, and the report."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(TIMED.format(imports=imports, body=body))
        words = [sys.executable, "-m", "dryfit", "run", "--json", "--gpu", "h200", *options, "train.py", str(steps)]
        done = subprocess.run(words, cwd=folder, capture_output=True, check=True, text=True)
    [(seconds, mebibytes)] = re.findall(r"took (\S+) (\d+)", done.stderr)
    return float(seconds), int(mebibytes), json.loads(done.stdout)


def main() -> None:
    whole = run("import torchvision", RESNET, 300, "--steps", "all")[0] / 300
    (few, few_mib, _), (many, many_mib, report) = (run("import torchvision", RESNET, steps) for steps in (5000, 50_000))
    skipped = (many - few) / 45_000
    print(
        f"ResNet-50: a whole step {whole * 1e3:.1f} ms, a repeated one {skipped * 1e3:.3f} ms, 1/{whole / skipped:.0f}"
    )
    print(f"  50,000 steps take {many:.1f} s. {report['covered']}")
    print(f"  They take {many_mib / few_mib:.2f} times the memory of 5,000: {many_mib} and {few_mib} MiB", flush=True)
    seconds, _, report = run(TRANSFORMERS, TRAINER)
    print(f"Trainer, 8B: {seconds:.1f} s. {report['verdict']}. {report['covered']}", *report["warnings"])


if __name__ == "__main__":
    main()
