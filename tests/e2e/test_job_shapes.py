"""Jobs that communicate and step in other ways than the example does."""

import pytest

JOB = """
import sys
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
settings = [{"width": 8} if dist.get_rank() == 0 else None]
dist.broadcast_object_list(settings)
width = settings[0]["width"]
flag = torch.zeros(1)
if dist.get_rank() == 0:
    assert dist.recv(flag) == 1 and flag.item() == 7
else:
    dist.send(flag + 7, 0)

class Layer(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight

model = torch.nn.Sequential(*(Layer(width, width, bias=False) for _ in range(2)))
if sys.argv[1] == "ddp":
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
else:
    for layer in model:
        layer.compile()
        fully_shard(layer)
    fully_shard(model)
first, second = (torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters())
last_step = torch.compile(second.step) if sys.argv[1] == "ddp" else second.step
for batch in torch.utils.data.DataLoader(torch.ones(24, width), batch_size=4, num_workers=1):
    model(batch).sum().backward()
    first.step()
    last_step()
    model.zero_grad()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_with_objects_a_data_loader_and_two_optimizers(workspace, observer, kind):
    observer.equip(workspace)
    workspace.write("job.py", JOB)
    workspace.launch(2, "run", command=["python", "-m", "job", kind]).expect(0)
    assert [each["name"] for each in workspace.report()["compile"]["passes"]] == ["record", "replay", "prove"]
    observer.torchrun(workspace, 2, ["-m", "job", kind]).assert_warm()
