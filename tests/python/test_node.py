"""A whole node: what ranks put on each other's cards, and processes that share one."""

import textwrap

import pytest
from dry_runs import dry  # noqa: F401

import dryfit

MIB, GIB = 1 << 20, 1 << 30
CONTEXT = dryfit.find_gpu("t4").context_bytes
JOB = """
import os, torch
local = int(os.environ["LOCAL_RANK"])
{before}
torch.distributed.init_process_group("nccl")
{select}
{after}
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
"""
ON_FIRST = "kept = torch.empty(2 << 30, dtype=torch.uint8, device='cuda:0')"


def job(dry, *options, before="", select="torch.cuda.set_device(local)", after=""):
    dry.write("train.py", JOB.format(before=before, select=select, after=after))
    return dry.report("--gpu", "t4", *(options or ("--world-size", "4")), "train.py")


def test_a_job_that_keeps_to_its_cards_is_not_charged(dry):
    report = job(dry)
    assert (report["verdict"], report["findings"], report["memory"]["other_process_bytes"]) == ("fits", [], 0)


@pytest.mark.parametrize(
    ("mistake", "line", "each"),
    [
        ({"after": ON_FIRST}, 7, CONTEXT + 2 * GIB),
        ({"before": "early = torch.ones(1).cuda()"}, 4, CONTEXT + 2 * MIB),
        ({"before": "torch.cuda.mem_get_info()"}, 4, CONTEXT),
    ],
)
def test_the_first_card_is_charged_for_what_every_other_rank_puts_there(dry, mistake, line, each):
    report = job(dry, **mistake)
    (finding,) = report["findings"]
    assert (finding["kind"], finding["source"], finding["bytes"]) == ("wrong-card", f"train.py:{line}", 3 * each)
    assert (report["verdict"], report["memory"]["other_process_bytes"]) == ("fits", 3 * each)


@pytest.mark.parametrize("options", [(), ("--rank", "all")])
def test_the_other_ranks_can_fill_it(dry, options):
    report = job(dry, "--world-size", "8", *options, after=ON_FIRST)
    assert report["verdict"] == "does-not-fit"
    assert report["memory"]["needed_bytes"] == 8 * (CONTEXT + 2 * GIB) + 2 * MIB + 20 * MIB


def test_a_rank_that_names_only_its_own_card_sees_it_as_the_first(dry):
    report = job(dry, before="os.environ['CUDA_VISIBLE_DEVICES'] = str(local)", select="", after=ON_FIRST)
    assert (report["verdict"], report["findings"]) == ("fits", [])


def test_a_script_that_selects_no_card_is_in_doubt_under_torchrun(dry):
    report = job(dry, "torchrun", "--nproc-per-node", "2", select="")
    assert report["verdict"] == "unsure" and "never selects a card" in report["warnings"][0]


def test_a_script_that_fails_on_the_next_rank_is_in_doubt(dry):
    report = job(dry, after="assert local == 0")
    assert report["verdict"] == "unsure" and "Rank 1 failed" in report["warnings"][0]


def with_child(dry, child, parent, status=0):
    script = f"""
import torch, torch.multiprocessing as mp
take = lambda gibibytes: torch.empty(gibibytes << 30, dtype=torch.uint8, device="cuda")
def work(tasks, done):
{textwrap.indent(child, "    ")}
if __name__ == "__main__":
    context = mp.get_context("spawn")
    tasks, done = context.Queue(), context.Queue()
    (child := context.Process(target=work, args=(tasks, done), daemon=True)).start()
{textwrap.indent(parent, "    ")}
    tasks.put(None)
    child.join()
"""
    dry.write("train.py", script)
    return dry.report("--gpu", "t4", "train.py", status=status)


def test_processes_on_one_card_share_its_memory(dry):
    child = "kept = take(9); done.put(0); tasks.get()"
    report = with_child(dry, child, "done.get(); print('free', torch.cuda.mem_get_info()[0]); take(9)", status=1)
    assert f"free {dryfit.find_gpu('t4').memory_bytes - 2 * CONTEXT - 9 * GIB}\n" in report["output"]
    assert (report["verdict"], report["memory"]["other_process_bytes"]) == ("does-not-fit", CONTEXT + 9 * GIB)


def test_processes_that_take_turns_or_have_cards_of_their_own_do_not(dry):
    dry.write("take.py", "import torch\ntorch.empty(9 << 30, dtype=torch.uint8, device='cuda')")
    dry.write("job.sh", "python take.py\nCUDA_VISIBLE_DEVICES=1 python take.py &\npython take.py\nwait")
    report = dry.report("--gpu", "t4", "job.sh")
    assert (report["verdict"], report["memory"]["needed_bytes"]) == ("fits", CONTEXT + 9 * GIB)


def test_a_shared_tensor_is_held_once_until_its_receiver_lets_go(dry):
    child = "got = tasks.get(); got += 1; done.put(got.numel()); tasks.get(); del got; done.put(0); tasks.get()"
    parent = """tasks.put(take(9)); assert done.get() == 9 << 30 == torch.cuda.memory_allocated()
tasks.put(0); done.get(); torch.cuda.ipc_collect(); assert torch.cuda.memory_allocated() == 0"""
    report = with_child(dry, child, parent)
    assert (report["verdict"], report["memory"]["needed_bytes"]) == ("fits", 2 * CONTEXT + 9 * GIB)


def test_a_chosen_rank_gets_what_rank_zero_prepares_and_broadcasts(dry):
    after = """flag = torch.tensor([7 if local == 0 else 0], device="cuda")
if local == 0: open("prepared", "w").close()
torch.distributed.barrier(); open("prepared").close()
torch.distributed.broadcast(flag, 0); print("heard", flag.item())"""
    report = job(dry, "--world-size", "4", "--rank", "3", after=after)
    assert "heard 7" in report["output"] and report["verdict"] == "fits"
