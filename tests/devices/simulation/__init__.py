"""A second device, ``"sim"``, made with torch's Python backend and computed on the CPU.

It refuses tensors from two devices in one operation, follows CUDA's autocast rules, has its own
random numbers and a limited memory, and keeps an account in ``card``. It says nothing about real
kernels or their speed. A process cannot remove it again, so tests on it run in a process of their
own, which calls ``install`` first. The package then picks it as it would any accelerator.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

from tests.devices.simulation import autocast, operators
from tests.devices.simulation.card import MODES, card

__all__ = ["MODES", "card", "install"]

_libraries = []  # Their kernels last only as long as they do.


def install(mode):
    assert mode in MODES
    card.mode = mode
    backend_registration._setup_privateuseone_for_python_backend("sim", _module(mode))
    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("aten", "_"))
    operators.register(_libraries[0])
    autocast.register(*_libraries)

    # The rest stands in for what a backend in C++ would bring: streams and an allocator.
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.synchronize = torch.sim.synchronize
    torch.__future__.set_swap_module_params_on_conversion(True)  # Keeps tied weights tied.
    stock = torch.Tensor.__deepcopy__

    def deep_copy(tensor, memo):
        if not tensor.is_sim:
            return stock(tensor, memo)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    torch.Tensor.__deepcopy__ = deep_copy


def _module(mode):
    """``torch.sim``, with the functions of ``torch.cuda`` or of ``torch.mps``."""
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: nullcontext(),
        synchronize=lambda device=None: card.wait(),
        empty_cache=lambda: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed_all=card.generator.manual_seed,
        get_rng_state=lambda device=None: card.generator.get_state(),
        set_rng_state=lambda state, device=None: card.generator.set_state(state),
    )
    if mode == "mps":
        module.recommended_max_memory = lambda: card.capacity
        module.current_allocated_memory = module.driver_allocated_memory = lambda: card.used
    else:
        module.is_bf16_supported = lambda including_emulation=True: (
            including_emulation or mode == "cuda"
        )
        module.mem_get_info = lambda device=None: (card.capacity - card.used, card.capacity)
        module.memory_allocated = module.memory_reserved = lambda device=None: card.used
        module.max_memory_allocated = lambda device=None: card.peak
        module.reset_peak_memory_stats = lambda device=None: setattr(card, "peak", card.used)
    return module
