"""A back end for CPU tensors that hands out Work objects as ProcessGroupNCCL does, and moves the data by gloo.

A synchronous collective returns no Work. Nor does a send or receive while coalescing: it starts at the end of
coalescing, and its data arrives only in the wait for the Work that the end returns. There are no streams here.
"""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ProcessGroupGloo


class Later(dist.Work):
    def __init__(self, works, arrivals):
        super().__init__()
        self.works, self.arrivals = works, arrivals

    def wait(self, timeout=None):
        while self.works:
            self.works.pop().wait()
        while self.arrivals:
            target, buffer = self.arrivals.pop()
            target.detach().copy_(buffer)
        return True


class NcclRules(Backend):
    supports_coalescing = True

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = ProcessGroupGloo(store, rank, size, timeout)
        self.collected = None

    def getBackendName(self):
        return "rules"

    def allreduce(self, tensors, options):
        work = self.gloo.allreduce(tensors, options)
        if options.asyncOp:
            return work
        work.wait()
        return None

    def barrier(self, options):
        return self.gloo.barrier(options)

    def send(self, tensors, peer, tag):
        return self._transfer(lambda: (self.gloo.send(tensors, peer, tag), []))

    def recv(self, tensors, peer, tag):
        buffers = [torch.empty_like(tensor) for tensor in tensors]
        return self._transfer(lambda: (self.gloo.recv(buffers, peer, tag), list(zip(tensors, buffers, strict=True))))

    def _transfer(self, begin):
        if self.collected is None:
            return self._launch([begin])
        self.collected.append(begin)
        return None

    @staticmethod
    def _launch(transfers):
        begun = [begin() for begin in transfers]
        return Later([work for work, _ in begun], [pair for _, pairs in begun for pair in pairs])

    def start_coalescing(self):
        self.collected = []

    def end_coalescing(self):
        transfers, self.collected = self.collected, None
        return self._launch(transfers) if transfers else None


_backends = []  # PyTorch holds only their C++ halves


def _create(*arguments):
    _backends.append(NcclRules(*arguments))
    return _backends[-1]


dist.Backend.register_backend("rules", _create, devices=["cpu"])
