"""The simulated device notices each kind of fault that the other tests count on it for."""

import pytest
import torch
import torch.nn.functional as F

from workbench._base import devices


def test_it_is_picked_and_says_what_it_can_do(card):
    assert devices.pick_device() == torch.device("sim", 0)
    assert devices.has_bfloat16(devices.pick_device()) == (card.mode == "cuda")
    assert not devices.has_bfloat16(torch.device("cpu"))


def test_tensors_from_two_devices_are_refused_but_for_numbers():
    here = torch.ones(2, device="sim")
    assert (here + torch.tensor(2.0)).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        here + torch.ones(2)
    with pytest.raises(TypeError):
        here.numpy()


def test_each_mode_lacks_what_its_hardware_lacks(card):
    def works(dtype):
        try:
            square = torch.ones(2, 2, dtype=dtype).to("sim")
            return (square @ square).cpu().sum() == 8
        except (TypeError, RuntimeError):
            return False

    assert works(torch.float64) == (card.mode != "mps")
    assert works(torch.bfloat16) == (card.mode != "t4")


def test_autocast_lowers_products_and_widens_softmax():
    square = torch.ones(2, 2, device="sim")
    with torch.autocast("sim", torch.float16):
        product = square @ square
        assert (product.dtype, product.softmax(-1).dtype) == (torch.float16, torch.float32)


def test_waits_are_counted(card):
    values = torch.arange(4, device="sim") * 2
    assert not card.waits
    values.sum().item(), values.cpu(), values[values > 2], torch.ones(1).to("sim")
    assert card.waits.total() == 4


def test_a_copy_whose_source_is_freed_before_a_wait_is_counted(card):
    kept = torch.ones(3)
    kept.to("sim", non_blocking=True).cpu()
    assert not card.copies_from_freed
    torch.ones(3).to("sim", non_blocking=True).cpu()
    assert card.copies_from_freed.total() == 1


def test_memory_is_counted_and_runs_out(card):
    before = card.used
    card.capacity = before + 6000
    held = torch.empty(1000, device="sim")
    assert card.used == before + 4000
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    assert (card.used, card.peak) == (before, before + 4000)


def test_its_random_numbers_are_its_own():
    torch.manual_seed(0)
    host, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first, second = (torch.rand(3, device="sim").tolist() for _ in range(2))
    torch.sim.set_rng_state(state)
    assert torch.rand(3, device="sim").tolist() == first != second
    assert torch.equal(torch.get_rng_state(), host)


def test_a_mask_with_grouped_heads_gets_no_fused_kernel(card):
    query, key, mask = torch.randn(1, 4, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(3, 5)
    wanted = F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)
    query, key, mask = (x.to("sim") for x in (query, key, mask))
    for keys in (key, key.repeat_interleave(2, 1)):
        found = F.scaled_dot_product_attention(query, keys, keys, mask, enable_gqa=True)
        torch.testing.assert_close(found.cpu(), wanted)
    assert [call.fused for call in card.attention] == [False, True]
