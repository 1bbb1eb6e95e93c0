"""Tiny PyTorch models. PyTorch is slow to import, so only the tests that use it do."""

import io
import pickle
import zipfile
from functools import cache
from pathlib import Path


@cache
def small_net():
    """Return a module, and its .pt2 file, which has a dynamic batch."""
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.ReLU())
            self.offset = torch.rand(48)

        def forward(self, pixelValues, gain, *, target):
            with torch.no_grad():
                y = self.layers(pixelValues) * gain + self.offset
            return {"logits": y * target[:, None], "flat": y.reshape(y.shape[0] * 48)}

    torch.manual_seed(0)
    net, batch = Net().eval(), {0: torch.export.Dim("batch")}
    shapes = {"pixelValues": batch, "gain": None, "target": batch}
    examples = (torch.ones(2, 32), 2.0), {"target": torch.ones(2)}
    torch.export.save(
        torch.export.export(net, *examples, dynamic_shapes=shapes), file := io.BytesIO()
    )
    return net, file.getvalue()


def write_pt2(path):
    path.write_bytes(small_net()[1])
    return path


def pickle_that_makes(path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (path,)

    return pickle.dumps(Trap(), 2)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
