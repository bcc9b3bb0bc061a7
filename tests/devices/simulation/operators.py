"""Runs torch's operators for the simulated device, by the CPU's kernels on the same bytes."""

import weakref
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from tests.devices.simulation import hollow
from tests.devices.simulation.card import Attention, card

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The host must see these operators' results, or their results' sizes, before it can go on.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm"}


def register(library):
    def has(name, key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or has(name, "CompositeImplicitAutograd"):
            continue
        short = name.removeprefix("aten::")
        if has(name, "CPU") or short in ("copy_", "convolution", "convolution_backward"):
            op = operator(short)
            reads_no_data = op.is_view or short.startswith(("set_", "is_set_to"))
            kernel = partial(op.redispatch, _CPU_KERNEL) if reads_no_data else partial(_run, op)
            library.impl(short, kernel, "PrivateUse1")
    library.impl("_to_copy", _to_copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", _attend, key)


def operator(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def _run(op, *args, **kwargs):
    for watcher in card.watchers:
        watcher(op, args, kwargs)
    tensors, twins = {}, {}

    def twin_of(tensor):
        if id(tensor) not in twins:
            tensors[id(tensor)], twins[id(tensor)] = tensor, on_host(tensor)
        return twins[id(tensor)]

    host_args, host_kwargs = hollow.replaced(twin_of, (args, kwargs))
    _apply_rules(op, args, kwargs, tensors.values())
    if "device" in kwargs:
        host_kwargs["device"] = "cpu"
    tensor_places, is_random = _facts(op)
    # A Python number that stood for a tensor arrives as a number, and needs another overload.
    numbers = any(not isinstance(args[at], Tensor) for at in tensor_places if at < len(args))
    kernel = op.overloadpacket if numbers else op
    if card.is_hollow and hollow.applies(tensors.values()):
        kernel = partial(hollow.run, kernel)
    with _own_generator() if is_random else nullcontext():
        result = kernel(*host_args, **host_kwargs)

    originals = {id(twins[key]): tensor for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        if tensor.shape != twins[key].shape:  # It was resized.
            _point_at(tensor, twins[key])
    return hollow.replaced(
        lambda t: originals[id(t)] if id(t) in originals else _on_card(t), result
    )


@cache
def _facts(op):
    places = [at for at, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"]
    return places, torch.Tag.nondeterministic_seeded in op.tags


def _apply_rules(op, args, kwargs, tensors):
    """Refuse what a real device would refuse, and count the times that the host would wait."""
    name = op.overloadpacket.__name__
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} on the device was given a generator of the CPU.")
    if card.mode == "t4" and name in _PRODUCTS and args[0].dtype == torch.bfloat16:
        raise RuntimeError("This card has no bfloat16 arithmetic.")
    if name == "copy_":
        target, source, non_blocking = (*args, False)[:3]
        if target.is_cpu != source.is_cpu and not non_blocking:
            card.wait()
        elif source.is_cpu and source.numel():
            card.start_copy(source)
        return
    indices = []  # These may be on the host, which then copies them and waits.
    if name in _INDEXING and not args[0].is_cpu:
        indices = [index for index in args[1] if index is not None]
    if name in _WAITING or any(index.is_cpu or index.dtype == torch.bool for index in indices):
        card.wait()
    for tensor in tensors:
        is_number = tensor.ndim == 0 and not (name.endswith("_") and tensor is args[0])
        if tensor.is_cpu and not is_number and all(tensor is not index for index in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")


def _to_copy(tensor, **options):
    """A copy to the host always waits, as one that does not would need pinned memory."""
    if options.get("device") == torch.device("cpu"):
        options["non_blocking"] = False
    return aten._to_copy.default.redispatch(_CPU_KERNEL, tensor, **options)


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """CUDA's flash kernel takes no mask, and its memory-efficient one no grouped heads."""
    flash = attn_mask is None and query.element_size() == 2
    efficient = query.shape[-3] == key.shape[-3]
    aligned = query.shape[-1] * query.element_size() % 16 == 0
    fused = query.ndim == 4 and aligned and (flash or efficient)
    card.attention.append(Attention(tuple(query.shape), tuple(key.shape), fused))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    if fused and not dropout_p and key.shape == value.shape:  # Like CUDA's, it keeps no scores.
        query, key, value = (
            x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value)
        )
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
        )[0]
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return aten._scaled_dot_product_attention_math(*arguments, **options)[0]


@contextmanager
def _own_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(card.generator.get_state())
    try:
        yield
    finally:
        card.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def on_host(tensor):
    if tensor.is_cpu:
        return tensor
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage().bytes_on_host
    return twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_card(host):
    if card.mode == "mps" and host.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _point_at(tensor, host):
    """Make a device's tensor use the bytes of one on the host, and charge the card for them."""
    held = host.untyped_storage()
    size = held.nbytes()
    card.allocate(size)
    storage = torch._C._construct_storage_from_data_pointer(
        held.data_ptr(), torch.device("sim", 0), size
    )
    storage.bytes_on_host = held
    weakref.finalize(storage, card.free, size).atexit = False
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
