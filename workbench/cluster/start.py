"""Starting a private Ray on this machine, or joining a cluster."""

import atexit
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from workbench._base.interrupts import handlers_kept

# What the processes of a local Ray inherit. With the first, each takes 127.0.0.1 as its address
# and listens only there; without it, each finds its address by the route to a public DNS server.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
# Ray has no option for either of these, so they are the only private names that are used. The
# first is how a Ray that has been imported already learns of the variable above. The others start
# servers: even with no dashboard and no usage reports, one asks three clouds' metadata addresses.
_LOOPBACK = {"ray._private.ray_constants.ENABLE_RAY_CLUSTER": False}
_NO_SERVERS = {
    f"ray._private.node.Node.{name}": lambda *args, **kwargs: None
    for name in ("start_api_server", "start_monitor")
}
_local: str | None = None  # The address of the Ray that this process started.


def start_ray(address: str | None = None, **options: Any) -> str:
    """Start a Ray on this machine, or join a cluster. Returns its address.

    The first actor calls this with no arguments, unless Ray is running. A local Ray listens only
    on 127.0.0.1, contacts no other host, and ends with this process or at ``ray.shutdown()``.

    Args:
        address: A cluster's ``"host:port"``, or ``"auto"`` on one of its nodes. By default
            ``RAY_ADDRESS``, if that is set.
        **options: For ``ray.init``, such as ``num_gpus`` or ``object_store_memory`` (1 GiB).
    """
    global _local
    ray = _import_ray()
    if ray.is_initialized():
        running = ray.get_runtime_context().gcs_address
        if options or address not in (None, "auto", running):
            raise RuntimeError(
                f"This process already uses the Ray at {running}. Call start_ray before making "
                "any actor, or call ray.shutdown() first."
            )
        return running
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    options = {"logging_level": logging.ERROR} | options
    # Ray's own handler of SIGTERM would replace the caller's, and exit with the status 15.
    with handlers_kept(), _replacing(_LOOPBACK):
        if address != "local":
            _check_address(address)
            ray.init(address, **options)
            return ray.get_runtime_context().gcs_address
        folder = tempfile.mkdtemp(prefix="ray-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        atexit.register(ray.shutdown)
        # Ray asks a cloud's metadata server about any TPU that it finds, unless told of none.
        options["resources"] = {"TPU": 0} | options.get("resources", {})
        options = {"object_store_memory": 1 << 30, "_temp_dir": folder} | options
        with patch.dict(os.environ, _PRIVATE), _replacing(_NO_SERVERS):
            ray.init("local", include_dashboard=False, **options)
    _local = ray.get_runtime_context().gcs_address
    return _local


def check_room(options: Mapping[str, Any], count: int) -> None:
    """Refuse actors that a local Ray could never place. A cluster may yet grow."""
    if start_ray() != _local:
        return
    there = _import_ray().cluster_resources()
    wanted = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus")}
    for name, each in (wanted | options.get("resources", {})).items():
        if each and each * count > there.get(name, 0):
            raise ValueError(
                f"This needs {each * count:g} {name}, but the local Ray has "
                f"{there.get(name, 0):g}. Ask for less in options=, or join a cluster with "
                "wb.start_ray(address)."
            )


def gpu_count() -> float:
    """How many GPUs the Ray has, in use or not."""
    start_ray()
    return _import_ray().cluster_resources().get("GPU", 0)


def _replacing(names: Mapping[str, Any]) -> ExitStack:
    """Patches, in a block. A Ray that lacks one of the names is not started."""
    with ExitStack() as patches:
        for name, value in names.items():
            try:
                patches.enter_context(patch(name, value))
            except (AttributeError, ImportError):
                raise RuntimeError(
                    f"Ray {_import_ray().__version__} has no {name}, so workbench cannot keep it "
                    "to this machine. Install an earlier version of Ray, or call "
                    "ray.init() yourself first, with Ray's own defaults."
                ) from None
        return patches.pop_all()


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise ImportError("This needs Ray. Run: pip install 'ray>=2.56,<2.62'") from None
    return ray


def _check_address(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or "://" in host:
        raise ValueError(
            f"{address!r} is not a Ray address. Give the head node's 'host:port', or 'auto', and "
            "run this on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise ConnectionError(
            f"No Ray answers at {address} ({error}). Start its head node, or leave the address "
            "out for a local Ray."
        ) from None
