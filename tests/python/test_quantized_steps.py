"""--quantize, quantized configurations and the optimizers that exist only in Python."""

import json
import re

import pytest
import torch
import transformers
from dry_runs import dry  # noqa: F401

import dryfit
from dryfit._libraries.safetensors import hollow

pytest.importorskip("bitsandbytes")
WIDTH, HIDDEN, LAYERS, VOCABULARY = 1024, 2048, 4, 2048
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "vocab_size": VOCABULARY,
}
MATRICES = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * HIDDEN)
OTHERS = (2 * VOCABULARY + 2 * LAYERS + 1) * WIDTH
# Bytes for each weight: its code, and its share of the scales.
NF4, INT8, GPTQ = 1 / 2 + 1 / 64 + 4 / (64 * 256), 1 + 4 / WIDTH, 1 / 2 + 2.5 / 128 + 4 / WIDTH


@pytest.fixture
def llama(tmp_path):
    def write(**fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
        return f"hf:{tmp_path}"

    return write


def says_no_master_weights(result):
    return any("no fp32 master weights" in text for text in result.assumptions)


@pytest.mark.parametrize(
    ("options", "stored", "each"),
    [
        ({"quantize": "nf4"}, None, NF4),
        ({"quantize": "int8"}, None, INT8),
        ({}, {"quant_method": "bitsandbytes", "load_in_4bit": True}, 1 / 2 + 4 / 64),
        ({}, {"quant_method": "gptq", "bits": 4, "group_size": 128}, GPTQ),
        ({}, {"quant_method": "mxfp4"}, 2),
    ],
)
def test_quantized_weights_keep_their_count_and_their_flops(llama, options, stored, each):
    whole = dryfit.estimate(llama(), seq=2048, lora=8)
    packed = dryfit.estimate(llama(quantization_config=stored), seq=2048, lora=8, **options)
    assert packed.model.parameters == whole.model.parameters
    assert (packed.flops.forward, packed.flops.backward) == (whole.flops.forward, whole.flops.backward)
    rest = whole.memory.at_peak_bytes.parameters - 2 * MATRICES
    assert packed.memory.at_peak_bytes.parameters - rest == pytest.approx(each * MATRICES, rel=0.01)
    assert packed.to_dict()["settings"]["precision"] == "bf16"


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        (None, {"quantize": "nf8"}, "Choose from nf4, int8"),
        (None, {"quantize": "nf4", "world_size": 2, "parallel": "fsdp"}, "whole copy"),
        (None, {"optimizer": "muon-foreach"}, "only one form"),
        ({"quant_method": "aqlm"}, {}, "quantized with 'aqlm'"),
        ({"load_in_8bit": True}, {"quantize": "nf4"}, "quantized already"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "int4"}, {}, "no 4-bit type"),
    ],
)
def test_what_cannot_be_done_is_refused(llama, stored, options, message):
    with pytest.raises(dryfit.UsageError, match=message):
        dryfit.estimate(llama(quantization_config=stored), seq=8, **options)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("adamw-8bit", (2 + 8 / 256) * (MATRICES + 2 * VOCABULARY * WIDTH) + 8 * (2 * LAYERS + 1) * WIDTH),
        ("muon", 2 * MATRICES + 4 * OTHERS),
        ("adafactor", 2 * (LAYERS * (11 * WIDTH + 3 * HIDDEN) + 2 * VOCABULARY + (2 * LAYERS + 3) * WIDTH)),
    ],
)
def test_an_optimizers_state(llama, name, state, in_backward):
    result = dryfit.estimate(llama(), seq=512, optimizer=name, step_in_backward=in_backward, steps=3)
    assert result.memory.at_peak_bytes.optimizer == pytest.approx(state, rel=0.01)
    assert result.to_dict()["memory"]["growth_bytes_per_step"] == 0


def test_a_model_in_cpp_takes_them_too():
    result = dryfit.estimate("builtin:deep-linear", optimizer="muon", steps=2)
    assert result.memory.at_peak_bytes.optimizer == 4 * (13 * 1024**2 + 2 * 12 * 1024)


@pytest.mark.parametrize(
    ("options", "has_none"),
    [({}, True), ({"optimizer": "adamw-8bit"}, True), ({"precision": "bf16-mixed"}, False), ({"lora": 8}, False)],
)
def test_the_report_says_when_there_are_no_master_weights(llama, options, has_none):
    assert says_no_master_weights(dryfit.estimate(llama(), seq=64, **options)) == has_none


def test_the_code_of_each_plan_takes_what_the_plan_says(llama):
    fit = dryfit.fit(llama(), batch=1, seq=128, memory="780MiB")
    plans = {plan.kinds[0]: plan for plan in fit.training_changes}
    assert fit.plans == []
    for kind in ("quantize", "adamw-8bit", "adafactor", "muon"):
        setup, _, step = plans[kind].code.partition("# Each step:")
        with dryfit.virtual_gpu() as gpu:
            with torch.device("cuda"):
                model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
            ids = torch.ones(1, 128, dtype=torch.long, device="cuda")
            names = {"torch": torch, "model": model, "lr": 1e-3, "batches": iter([ids] * 3)}
            names["compute_loss"] = lambda ids, names=names: names["model"](input_ids=ids, labels=ids).loss
            exec(setup, names)
            torch.cuda.reset_peak_memory_stats()
            for _ in range(3):
                exec(step or "model.zero_grad(); compute_loss(next(batches)).backward(); optimizer.step()", names)
            peak = gpu.peak_allocated_bytes
        assert peak == pytest.approx(plans[kind].estimate.memory.peak_allocated_bytes, rel=0.03), kind


LOADING = """
import gc, torch, transformers
for folder in ("real", "hollow", "bare"):
    before = torch.cuda.memory_allocated()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": 0})
    print("HOLDS", torch.cuda.memory_allocated() - before)
    model(torch.ones(1, 2048, dtype=torch.long, device="cuda")).logits.sum().backward()
    del model
    gc.collect()
"""


def test_a_packed_checkpoint_loads_without_its_contents(dry):
    config = transformers.AutoConfig.for_model(**LLAMA | {"num_hidden_layers": 1, "hidden_size": 256})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(dry.folder / "whole")
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(dry.folder / "whole", quantization_config=packing)
    model.save_pretrained(dry.folder / "real")
    for name in ("hollow", "bare"):
        model.config.save_pretrained(dry.folder / name)
    saved = (dry.folder / "real/model.safetensors").read_bytes()
    header = json.loads(saved[8 : 8 + int.from_bytes(saved[:8], "little")])
    hollow.write(dry.folder / "hollow/model.safetensors", header)
    dry.write("load.py", LOADING)
    held = [int(size) for size in re.findall(r"HOLDS (\d+)", dry.report("load.py")["output"])]
    assert held == [pytest.approx(len(saved), rel=0.01)] * 3
