"""Real processes in one process group, started once and given many cases."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback

import torch
from torch import distributed

# Forking a server that has imported torch starts a rank in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "pytest"])
DIED = "died"


def _serve(connection, rank, size, store, backend, gpu):
    os.environ |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TRITON_INTERPRET": "0" if gpu else "1",
    }
    torch.set_num_threads(1)
    distributed.init_process_group(
        backend,
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(minutes=10),
    )
    while True:
        message = connection.recv_bytes()
        try:
            case, arguments = pickle.loads(message)
            torch.manual_seed(0)
            reply = (case(*arguments), None)
        except BaseException:
            reply = (None, traceback.format_exc())
        connection.send_bytes(pickle.dumps(reply))


class World:
    """CPU ranks run Triton in its interpreter."""

    def __init__(self, size, *, backend="gloo", gpu=False, patience=120):
        self.size, self._settings, self._patience = size, (backend, gpu), patience
        self._ranks = []

    def start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            mine, theirs = CONTEXT.Pipe()
            arguments = (theirs, rank, self.size, f"{self._folder.name}/store", *self._settings)
            process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, mine))

    def run(self, case, *arguments, may_die=(), last=False):
        """`case(*arguments)` on every rank. A failure, or the `last` case, ends the ranks."""
        if not self._ranks:
            self.start()
        for _, connection in self._ranks:
            connection.send_bytes(pickle.dumps((case, arguments)))
        deadline, results, failures = time.monotonic() + self._patience, [], []
        for rank, (_, connection) in enumerate(self._ranks):
            result, failure = None, f"no answer in {self._patience} s"
            try:
                if connection.poll(max(0, deadline - time.monotonic())):
                    result, failure = pickle.loads(connection.recv_bytes())
            except (EOFError, ConnectionError):
                result, failure = DIED, None if rank in may_die else "the process died"
            results.append(result)
            if failure:
                failures.append(f"rank {rank}: {failure}")
        if failures or may_die or last:
            self.stop()
        assert not failures, "\n".join(failures)
        return results

    def stop(self):
        for process, connection in self._ranks:
            process.kill()
            process.join()
            connection.close()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []
