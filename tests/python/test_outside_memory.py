"""Memory outside the allocator, against figures that others measured."""

import pytest
import torch
import torch.distributed as dist

import dryfit

MIB, GIB = 1 << 20, 1 << 30


def estimate_of(gpu, ranks, work, **options):
    with dryfit.virtual_gpu(gpu, world_size=ranks, **options) as card:
        dist.init_process_group("nccl")
        work(torch.ones(ranks, 1024, device="cuda"))
    return card.estimate()


def sharded(tensor):
    dist.all_gather_into_tensor(tensor, tensor[:1].clone())
    dist.all_reduce(tensor)


def in_groups(count):
    return lambda tensor: [dist.all_reduce(tensor, group=dist.new_group()) for _ in range(count)]


# What processes held beside torch's cache, in the out-of-memory messages of prime-rl's benchmarks.
@pytest.mark.parametrize(
    ("gpu", "ranks", "gibibytes"),
    [("h100-80gb", 1, 1.28), ("h100-80gb", 8, 1.99), ("b200", 8, 2.22), ("rtx-a6000", 2, 0.47)],
)
def test_a_sharded_job_holds_what_was_measured(gpu, ranks, gibibytes):
    assert estimate_of(gpu, ranks, sharded).memory.context_bytes / GIB == pytest.approx(gibibytes, abs=0.35)


def test_each_group_that_is_used_and_each_kind_of_collective_adds_its_buffers():
    one, two = (estimate_of("a100-80gb", 2, in_groups(count)).memory.communication_bytes for count in (1, 2))
    assert (two - one) / MIB == pytest.approx(544, rel=0.1)  # NVIDIA/nccl issue 964.
    assert estimate_of("a100-80gb", 2, lambda _: dist.new_group()).memory.communication_bytes == 0

    def exchanged(tensor):
        sharded(tensor)
        dist.all_to_all_single(tensor.clone(), tensor)

    before, after = (estimate_of("h100-80gb", 8, work).memory.communication_bytes for work in (sharded, exchanged))
    assert 2.2 < (after - before) / GIB < 3.3  # Between prime-rl's figure and that of NVIDIA/nccl issue 1685.


def test_little_room_beside_nccl_is_a_doubt_and_none_is_a_failure():
    needed = estimate_of("h100-80gb", 8, sharded).memory.needed_bytes // MIB
    verdicts = [estimate_of("h100-80gb", 8, sharded, memory=f"{needed + more}MiB").verdict for more in (100, 1000)]
    assert verdicts == ["unsure", "fits"]
    with pytest.raises(torch.OutOfMemoryError):
        estimate_of("h100-80gb", 8, sharded, memory=f"{needed - 100}MiB")


def test_a_graph_holds_memory_for_each_kernel_while_it_lives():
    with dryfit.virtual_gpu() as card:
        x = torch.ones(1, device="cuda")
        for _ in range(3):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(1000):
                    x += 1
            graph.reset()
    assert card.estimate().memory.graph_bytes == 1000 * 10_000
