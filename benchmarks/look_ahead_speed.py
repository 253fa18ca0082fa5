"""What looking ahead adds to a Trainer fine-tune on rows of varying length, beside `--steps 3`."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import random, sys, torch, transformers
from torch.nn.utils.rnn import pad_sequence
random.seed(0)
def rows(count):
    return [torch.ones(2 + int(random.lognormvariate(4.5, 0.6)), dtype=torch.long) for _ in range(count)]
def collate(batch):
    ids = pad_sequence(batch, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids, "labels": ids}
sizes = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=8, num_attention_heads=16)
arguments = transformers.TrainingArguments(
    "out", bf16=True, eval_strategy="steps", eval_steps=500, report_to=[], remove_unused_columns=False)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
transformers.Trainer(model, arguments, collate, rows(int(sys.argv[1])), rows(500)).train()
"""


def timed(folder: str, rows: int, *options: str) -> tuple[float, dict]:
    words = [sys.executable, "-m", "dryfit", "run", "--json", *options, "train.py", str(rows)]
    seconds = []
    for _ in range(3):  # The least counts, since one run's noise can exceed what looking ahead adds.
        start = time.perf_counter()
        done = subprocess.run(words, cwd=folder, capture_output=True, check=True)
        seconds.append(time.perf_counter() - start)
    return min(seconds), json.loads(done.stdout)


def main() -> None:
    added = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for rows in (10_000, 100_000):
            peer, _ = timed(folder, rows, "--steps", "3")
            seconds, report = timed(folder, rows)
            added.append(seconds - peer)
            print(f"{rows:,} rows: {seconds:.1f} s beside {peer:.1f} s, adds {added[-1]:.1f} s, {seconds / peer:.2f}x")
            print(f"  {report['verdict']}. {report['covered']}", *report["warnings"], flush=True)
    print(f"Ten times the rows add {added[1] / added[0]:.1f} times as much.")


if __name__ == "__main__":
    main()
