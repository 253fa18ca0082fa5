"""What the holders of the peak are called."""

import pytest
import torch
import transformers
from torch import nn

import dryfit

MIB = 1 << 20


def holders(gpu):
    return {holder.name: holder.bytes for holder in gpu.estimate().memory.tensors}


def test_a_tensor_is_named_for_the_call_that_made_it():
    with dryfit.virtual_gpu() as gpu:
        x = torch.zeros(512, 1024, device="cuda")
        kept = [x.half(), x.clone(), x.t().contiguous(), torch.empty_like(x, dtype=torch.int32)]
        kept[-1].copy_(x)
    assert {name.partition(": ")[2] for name in holders(gpu)} == {
        "float32 512x1024 from zeros",
        "float16 512x1024 from to",
        "float32 512x1024 from clone",
        "float32 1024x512 from contiguous",
        "int32 512x1024 from empty_strided",
    }


def test_saved_tensors_are_activations_when_forward_runs_out_of_memory():
    with dryfit.virtual_gpu("t4") as gpu:
        model = nn.Sequential(*[nn.Tanh() for _ in range(40)])
        with pytest.raises(torch.OutOfMemoryError):
            model(torch.empty(256 * MIB, device="cuda", requires_grad=True))
    memory = gpu.estimate().memory
    assert memory.at_peak_bytes.temporaries == 0
    assert memory.at_peak_bytes.activations >= memory.peak_allocated_bytes - 1024 * MIB


def test_transformers_kv_cache_is_named():
    config = transformers.LlamaConfig(hidden_size=256, intermediate_size=64, num_hidden_layers=3, num_attention_heads=4)
    with dryfit.virtual_gpu() as gpu, torch.device("cuda"), torch.no_grad():
        transformers.LlamaForCausalLM(config)(torch.full((2, 512), 9))
    assert holders(gpu)["activations: float32 2x4x512x64 in the KV cache"] == 3 * 2 * MIB


def test_buffers_that_are_a_kv_cache_are_named():
    with dryfit.virtual_gpu() as gpu:
        layer = nn.Linear(4, 4)
        layer.register_buffer("k_cache", torch.zeros(512, 512))
        layer.cuda()(torch.ones(4, device="cuda"))
    assert holders(gpu)["buffers: float32 512x512 in the KV cache"] == MIB


def test_master_weights_are_the_optimizers_and_are_not_counted_twice():
    with dryfit.virtual_gpu() as gpu:
        model = nn.Linear(4096, 4096, bias=False, device="cuda", dtype=torch.bfloat16)
        master, model.weight.main_grad = model.weight.detach().float(), torch.zeros(4096, 4096, device="cuda")
        optimizer = torch.optim.SGD([master])
        for _ in range(2):
            model(torch.ones(8, 4096, device="cuda", dtype=torch.bfloat16)).sum().backward()
            master.grad, model.weight.grad = model.weight.main_grad.add_(model.weight.grad), None
            optimizer.step()
    estimate = gpu.estimate()
    held = estimate.memory.at_peak_bytes
    assert (estimate.model.parameters, held.parameters, held.optimizer) == (4096**2, 32 * MIB, 64 * MIB)
    assert held.gradients >= 64 * MIB
