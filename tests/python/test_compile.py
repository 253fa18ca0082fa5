"""torch.compile on the virtual GPU. test_compiled_oracle.py holds its peaks against the real code's."""

import inspect
import sys

import pytest
import torch
from dry_runs import dry  # noqa: F401
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import dryfit

pytest.importorskip("triton")

MIB = 1 << 20
ROWS, WIDTH = 4096, 256
PRODUCT = 2 * ROWS * WIDTH * WIDTH


@pytest.fixture
def gpu():
    with dryfit.virtual_gpu("a100-80gb") as gpu:
        yield gpu


def cuda(*sizes, **settings):
    return torch.empty(*sizes, device="cuda", **settings)


def fused(gpu):
    return [name for name in gpu.recording.operation_names() if name.startswith("triton_")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        hidden = self.up(x).sin().cos().tanh()
        return self.down(hidden)


def blocks():
    return nn.Sequential(*(Block() for _ in range(3))), torch.empty(ROWS, WIDTH, requires_grad=True)


def test_a_chain_is_one_kernel_that_moves_each_tensor_once(gpu):
    x = cuda(256 * MIB)
    torch.compile(lambda x: x.sin().mul(2).exp().add(1))(x)
    assert len(fused(gpu)) == 1 and gpu.peak_allocated_bytes == 2 * x.nbytes
    at_full_speed = 2 * x.nbytes / gpu.gpu.memory_bandwidth_bytes_per_second
    assert at_full_speed < gpu.estimate().time.step_seconds < 1.3 * at_full_speed


def test_a_lookup_reads_only_its_rows(gpu):
    table = cuda(1 << 20, 1024)
    torch.compile(lambda ids: table[ids] * 2)(cuda(16, dtype=torch.long))
    assert gpu.estimate().time.step_seconds < table.nbytes / gpu.gpu.memory_bandwidth_bytes_per_second / 10


def test_one_graph_serves_every_block_and_work_keeps_its_module_and_line():
    eager, compiled = (dryfit.estimate(blocks, compile=wanted) for wanted in (False, True))
    for estimate in (eager, compiled):
        products = {layer.name: (layer.forward_flops, layer.backward_flops) for layer in estimate.model.layers}
        assert {products[f"{block}.{name}"] for block in range(3) for name in ("up", "down")} == {
            (PRODUCT, 2 * PRODUCT)
        }
    assert compiled.memory.peak_allocated_bytes < eager.memory.peak_allocated_bytes
    assert compiled.time.step_seconds < eager.time.step_seconds
    line = inspect.getsourcelines(Block.forward)[1] + 1
    assert any(holder.name.endswith(f"test_compile.py:{line}") for holder in compiled.memory.lines)
    assert compiled.warnings == [] and any(holder.name.endswith("from mm") for holder in compiled.memory.tensors)
    quick_host = {f"host_{cost}_seconds": 1e-9 for cost in ("operation", "library", "launch", "fused")}
    seconds = [dryfit.predict_time(each.recording, quick_host).weight_gradient_seconds for each in (eager, compiled)]
    assert seconds[1] == pytest.approx(seconds[0], rel=0.01)


def test_a_cached_graph_names_the_lines_that_it_has_now(tmp_path):
    for gap in (0, 5):
        script = tmp_path / f"script{gap}.py"
        script.write_text("\n" * gap + "def double(x):\n    return x * 2\n")
        exec(compile(script.read_text(), str(script), "exec"), names := {})
        with dryfit.virtual_gpu() as gpu:
            torch.compile(names["double"])(cuda(MIB))
        assert any(holder.name.endswith(f"{script.name}:{gap + 2}") for holder in gpu.estimate().memory.lines)


def test_graph_breaks_dynamic_shapes_and_checkpoints(gpu):
    model = blocks()[0].cuda()

    @torch.compile(dynamic=True)
    def loss(x):
        x = checkpoint(model[0], x, use_reentrant=False)
        torch._dynamo.graph_break()
        return x.square().sum()

    for rows in (ROWS, 2 * ROWS):
        loss(cuda(rows, WIDTH, requires_grad=True)).backward()
    flops = gpu.estimate().flops
    assert (flops.forward, flops.backward, flops.recomputed) == (6 * PRODUCT, 15 * PRODUCT, 3 * PRODUCT)
    assert torch._dynamo.utils.counters["graph_break"] and gpu.estimate().warnings == []


def test_a_compiled_optimizer_makes_steps_and_needs_no_temporaries(gpu):
    weight = nn.Parameter(cuda(16 * MIB))
    optimizer = torch.optim.Adam([weight])
    update = torch.compile(lambda: optimizer.step())
    for _ in range(3):
        weight.sum().backward()
        update()
    memory = gpu.estimate().memory
    assert len(memory.step_peaks_bytes) == 3 and fused(gpu)
    assert memory.at_peak_bytes.optimizer == pytest.approx(2 * weight.nbytes, abs=512)
    assert memory.peak_allocated_bytes == pytest.approx(4 * weight.nbytes, rel=1e-3)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_parallel_wrappers_keep_their_products_and_communication(parallel):
    eager, compiled = (
        dryfit.estimate(blocks, compile=wanted, world_size=4, parallel=parallel) for wanted in (False, True)
    )
    assert (compiled.flops.forward, compiled.flops.backward) == (6 * PRODUCT, 12 * PRODUCT)
    assert compiled.time.communication_seconds == pytest.approx(eager.time.communication_seconds)
    assert any(name.startswith("triton_") for name in compiled.recording.operation_names())


def test_flex_attention_writes_no_scores_and_skips_masked_blocks(gpu):
    length, heads, width, block, window = 16384, 4, 64, 128, 1024
    attend = torch.compile(flex_attention)
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < window), None, None, length, length, "cuda")
    x = cuda(1, heads, length, width, dtype=torch.bfloat16, requires_grad=True)
    gpu.reset_peaks()
    attend(x, x, x, block_mask=mask).sum().backward()
    assert gpu.peak_allocated_bytes < 8 * x.nbytes
    touched = sum(min(row + 1, window // block + 1) for row in range(length // block))
    flops = gpu.estimate().flops
    assert flops.forward == pytest.approx(4 * heads * width * touched * block**2, rel=1e-3)
    assert flops.backward == 2 * flops.forward


def test_the_time_model_pads_a_ragged_product_as_inductor_would(gpu):
    left, right = cuda(8192, 768, dtype=torch.bfloat16), cuda(768, 50257, dtype=torch.bfloat16)
    torch.compile(lambda: (left @ right).sum(), mode="max-autotune-no-cudagraphs")()
    assert gpu.estimate().flops.forward == 2 * 8192 * 768 * 50264
    assert gpu.peak_allocated_bytes < left.nbytes + 2.1 * right.nbytes + 2 * 8192 * 50264 + 16 * MIB


def test_code_that_cannot_be_compiled_runs_eagerly_with_a_warning(gpu):
    def refuse(graph):
        raise RuntimeError("no lowering")

    with torch._inductor.config.patch(post_grad_custom_post_pass=refuse):
        assert torch.compile(lambda x: x.sin())(cuda(8)).shape == (8,)
    assert "sin" in gpu.recording.operation_names()
    assert ["ran eagerly" in warning and "no lowering" in warning for warning in gpu.estimate().warnings] == [True]


def test_compiling_what_is_never_called_says_nothing(gpu):
    torch.compile(lambda x: x.sin())
    cuda(8).cos()
    assert not [text for text in gpu.estimate().assumptions if "compile" in text]


@pytest.mark.parametrize("captures_update", [True, False])
def test_replays_cost_no_launches_and_count_as_steps(gpu, captures_update):
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))).cuda(), cuda(8, 8)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()

    step(), step()
    eager = gpu.estimate()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step() if captures_update else model(x).sum().backward()
    for _ in range(2):
        graph.replay()
        captures_update or optimizer.step()
    replayed = gpu.estimate()
    assert len(replayed.memory.step_peaks_bytes) == 4 and replayed.flops.backward == eager.flops.backward
    assert replayed.time.step_seconds < eager.time.step_seconds / 2


def test_waiting_for_the_gpu_inside_a_capture_fails_as_on_a_card(gpu):
    with (
        pytest.raises(RuntimeError, match="not permitted when stream is capturing"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        cuda(8).sum().item()


def test_a_float8_product_is_counted():
    with dryfit.virtual_gpu("h100-80gb") as gpu:
        left, right = (cuda(rows, WIDTH, dtype=torch.float8_e4m3fn) for rows in (ROWS, WIDTH))
        scale = cuda(())
        torch.compile(lambda: torch._scaled_mm(left, right.T, scale, scale, out_dtype=torch.bfloat16))()
    assert gpu.estimate().flops.forward == PRODUCT and gpu.estimate().warnings == []


def test_a_module_that_its_owner_compiled_is_estimated_and_split_for_ddp():
    model, batch = blocks()
    estimate = dryfit.estimate(torch.compile(model), batch)
    layers = {layer.name: (layer.parameters, layer.forward_flops) for layer in estimate.model.layers}
    assert layers["2.up"] == (WIDTH * WIDTH, PRODUCT) and estimate.warnings == []
    with dryfit.virtual_gpu(world_size=2) as gpu:
        torch.distributed.init_process_group()
        # DDP must outlive backward: torch's reducer is used after it is freed if the collector takes it meanwhile.
        replica = nn.parallel.DistributedDataParallel(model.cuda(), bucket_cap_mb=1)
        torch.compile(replica)(batch.cuda()).sum().backward()
    products = [layer.forward_flops for layer in gpu.estimate().model.layers if layer.type == "Linear"]
    assert products == [PRODUCT] * 6 and gpu.estimate().time.communication_seconds > 0


def test_fit_offers_compiling_with_the_code_that_it_ran():
    def model(batch):
        return blocks()[0], torch.empty(batch, WIDTH, requires_grad=True)

    needed = dryfit.estimate(model, batch=ROWS).memory.needed_bytes
    plans = dryfit.fit(model, batch=ROWS, memory=needed - 16 * MIB).plans
    (plan,) = (plan for plan in plans if "compile" in plan.kinds)
    assert (plan.kinds, plan.arguments) == (["compile"], ["--compile"]) and "block.compile(" in plan.code


def test_a_replay_overlaps_what_was_captured_on_two_streams():
    def seconds(forks):
        with dryfit.virtual_gpu() as gpu:
            x, graph, side = cuda(64 * MIB), torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with torch.cuda.graph(graph):
                main = torch.cuda.current_stream()
                side.wait_stream(main)
                with torch.cuda.stream(side if forks else main):
                    x.sin()
                x.cos()
                main.wait_stream(side)
            graph.replay()
        return gpu.estimate().time.step_seconds

    assert seconds(forks=True) == pytest.approx(seconds(forks=False) / 2, rel=0.05)


def test_without_triton_it_runs_eagerly_with_a_warning(gpu, monkeypatch):
    compiled = torch.compile(lambda x: x.sin())
    monkeypatch.setitem(sys.modules, "triton", None)
    compiled(cuda(8))
    assert "sin" in gpu.recording.operation_names()
    assert ["has no Triton" in warning for warning in gpu.estimate().warnings] == [True]


def test_run_can_be_told_not_to_compile(dry):
    dry.write("train.py", "import torch\ntorch.compile(lambda x: x.sin().cos())(torch.empty(1 << 20, device='cuda'))")
    report = dry.report("--no-compile", "train.py")
    assert report["memory"]["peak_allocated_bytes"] == 3 * 4 * MIB and report["verdict"] == "fits"
    assert any("runs eagerly" in text for text in report["assumptions"])


def test_a_graph_that_is_alive_at_exit_prints_nothing(dry):
    program = """
    import torch
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
    """
    dry.write("train.py", program)
    assert "Traceback" not in dry.report("train.py")["output"]
