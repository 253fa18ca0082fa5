"""The virtual GPU on a machine that has a real one, which is here the mock driver's."""

import json

import beside_a_real_gpu
import mock_cuda
import pytest

pytestmark = pytest.mark.skipif(not mock_cuda.available(), reason="needs torch's CUDA wheels and a C++ compiler")


@pytest.fixture(scope="module")
def seen():
    done = mock_cuda.run([beside_a_real_gpu.__file__])
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("use", beside_a_real_gpu.USES)
def test_nothing_reaches_the_driver(seen, use):
    assert "cudaMalloc" in seen["driver_calls"]["real"]  # The log works.
    assert seen["driver_calls"]["virtual"][use] == []


def test_it_is_left_alone_and_works_afterwards(seen):
    found = seen["real_gpu_afterwards"]
    assert (found["started"], found["allocations"], found["kept"]) == (False, 0, [0, 1, 2, 3, 4])
    assert len(set(found["peaks"])) == 1


def test_its_choice_of_attention_and_the_virtual_ones_stay_apart(seen):
    real, a100, h100, t4, real_again = seen["attention_order"]
    assert "Cudnn" in real and real == h100 == real_again
    assert "Flash" in a100 and "Attention" not in t4


def test_a_users_order_of_attention_kernels_works_as_on_the_card(seen):
    virtual, real = seen["own_attention_order"]
    assert virtual == real


def test_a_batch_and_a_model_on_it_are_estimated_with_their_values(seen):
    assert len(set(seen["batch_on_the_real_gpu"]["peaks"])) == 1
    assert seen["batch_on_the_real_gpu"]["allocations"] == 0


@pytest.mark.parametrize("first_call", beside_a_real_gpu.FIRST_CALLS)
def test_allocator_settings_count_only_before_cuda_starts(seen, first_call):
    assert seen["None"][1] < seen["torch.cuda.get_device_name()"][1]
    virtual, real = seen[first_call]
    assert virtual == real


def test_the_same_allocator_settings_are_accepted(seen):
    virtual, real = seen["settings_taken"]
    assert virtual == real and real["max_split_size_mb:128mb"]
