"""Real gloo ranks that many tests share, since starting one takes seconds."""

import datetime
import faulthandler
import multiprocessing.forkserver
import os
import sys
import tempfile
import traceback

import cloudpickle
import pytest
import torch
import torch.distributed as dist

PATIENCE = 300  # seconds


class RankPool:
    def __init__(self, size, *modules):
        # The ranks are forks of one process that has imported the libraries.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rank_imports", *modules])
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # or else it does not find them
            multiprocessing.forkserver.ensure_running()
        self._home = tempfile.TemporaryDirectory()
        self._pipes, self._processes, self._world, self._worlds = [], [], None, 0
        for rank in range(size):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(rank, theirs), daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, size, function, *args, timeout=60):
        """What `function(rank, *args)` returns on each rank of a default group with that `timeout`."""
        if self._world != (size, timeout):
            self._world, self._worlds = (size, timeout), self._worlds + 1
        store = f"file://{self._home.name}/{self._worlds}"
        for pipe in self._pipes[:size]:
            pipe.send_bytes(cloudpickle.dumps((store, size, timeout, function, args)))
        answers = []
        for pipe in self._pipes[:size]:
            assert pipe.poll(PATIENCE), "a rank hangs"
            answers.append(cloudpickle.loads(pipe.recv_bytes()))
        if failures := [f"rank {rank}: {error}" for rank, (error, _) in enumerate(answers) if error]:
            self._world = None
            raise AssertionError("\n".join(failures))
        return [result for _, result in answers]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._home.cleanup()


def _serve(rank, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    faulthandler.enable()
    torch.set_num_threads(1)
    joined = None
    while True:
        store, size, timeout, function, args = cloudpickle.loads(pipe.recv_bytes())
        try:
            if store != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                dist.init_process_group("gloo", store, datetime.timedelta(seconds=timeout), size, rank)
                joined = store
            answer = None, function(rank, *args)
        except BaseException:  # pytest's failures are no Exception
            answer = traceback.format_exc(), None
        pipe.send_bytes(cloudpickle.dumps(answer))
