"""torchrun, listening on 127.0.0.1 only."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(ranks, *arguments, timeout=600):
    """Run ``torchrun --nproc-per-node RANKS ARGUMENTS`` in the checkout's root."""
    command = [sys.executable, "-m", "tests.torchrun", f"--nproc-per-node={ranks}", *arguments]
    with subprocess.Popen(
        list(map(str, command)),
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # Unlike a kill, this is passed on to the ranks.
    return process.returncode, output


if __name__ == "__main__":
    from torch.distributed import TCPStore, run

    # torchrun's own store would listen on every address. It shares one that has its port already.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
