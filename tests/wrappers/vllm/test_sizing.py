"""An engine's share of a device, for models of Qwen2.5's shapes."""

from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from workbench.wrappers.vllm.sizing import Room, memory_options

GIB = 2**30
SLEEPS = {"dtype": torch.bfloat16, "enable_sleep_mode": True}
# name: (width, MLP width, layers, heads, key heads, a token's keys and values in 16 bits)
SHAPES = {
    "0.5B": (896, 4864, 24, 14, 2, 12288),
    "1.5B": (1536, 8960, 28, 12, 2, 28672),
    "7B": (3584, 18944, 28, 28, 4, 57344),
}


@cache
def model(name):
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    shape = dict(zip(keys.split(), SHAPES[name], strict=False))
    config = AutoConfig.for_model("qwen2", tie_word_embeddings=name != "7B", **shape)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def card(total, held=0):
    return Room(int(total * GIB - held), held, int(total * GIB))


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize(
    ("name", "total", "loaded", "training"),  # The last two are bytes for each weight.
    [("0.5B", 15, 4, 16), ("1.5B", 15, 2, 2.4), ("1.5B", 40, 4, 16), ("7B", 40, 2, 2.4)],
)
def test_the_trainer_fits_beside_the_waking_engine(name, total, loaded, training, is_loaded):
    count = model(name).num_parameters()
    room = card(total, loaded * count * is_loaded)
    options = memory_options(model(name), room, SLEEPS)
    engine = options["gpu_memory_utilization"] * room.total
    assert 2 * count + options["kv_cache_memory_bytes"] < engine <= room.free
    assert engine + training * count < 0.9 * room.total
    assert options["kv_cache_memory_bytes"] >= 16384 * SHAPES[name][-1]


def test_the_cache_follows_the_free_memory_up_to_what_256_rows_can_use():
    def tokens(total, **options):
        chosen = memory_options(model("0.5B"), card(total), SLEEPS | options)
        return chosen["kv_cache_memory_bytes"] / SHAPES["0.5B"][-1]

    assert tokens(12) < tokens(15) < tokens(40) == tokens(80) == 256 * 1024
    assert tokens(15, enable_sleep_mode=False) == pytest.approx(tokens(15) / 2)
    assert tokens(80, dtype="float32") == 2 * tokens(80)
    assert tokens(80, max_model_len=300_000) == 300_000


def test_what_cannot_fit_is_refused_unless_the_user_has_sized_it():
    room = card(24, 15 * GIB)
    with pytest.raises(MemoryError, match=r"at least 15\.9 GiB.* 9\.0 GiB is free.*another GPU"):
        memory_options(model("7B"), room, SLEEPS)
    assert memory_options(model("7B"), room, SLEEPS | {"gpu_memory_utilization": 0.3}) == {}
    own = memory_options(model("7B"), room, SLEEPS | {"kv_cache_memory_bytes": GIB})
    assert own["kv_cache_memory_bytes"] == GIB and own["gpu_memory_utilization"] < 9 / 24
    assert memory_options(model("7B"), room, SLEEPS | {"tensor_parallel_size": 4})


def test_a_cpu_gets_only_a_cache_and_may_swap():
    def options(free):
        return memory_options(model("0.5B"), Room(free * GIB, 0, 0, True), {"dtype": "float32"})

    assert options(64) == {"kv_cache_memory_bytes": 32768 * 24576}
    assert options(1) == {"kv_cache_memory_bytes": 4096 * 24576}
