"""Writes the files that weights_test.cpp reads. With `check`, reads the file that it has written."""

import argparse
import json
import struct
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.jit._script import script  # torch 2.16 has no public name for it

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "C64": torch.complex64,
    "I64": torch.int64,
    "U16": torch.uint16,
    "I8": torch.int8,
    "BOOL": torch.bool,
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.branch = nn.Linear(8, 3), nn.Linear(5, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.branch(self.body(x).tanh()))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.net(x)


def bytes_of(tensor):
    return bytes(tensor.resolve_conj().reshape(-1).clone().view(torch.uint8).tolist())


def write_safetensors(tensors, path):
    """With data that starts at an odd place, as the first writers of the format left it."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += bytes_of(tensor)
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_shards(state, folder, index, write):
    Path(folder).mkdir()
    shard_of = {name: f"part-{number % 2}" for number, name in enumerate(state)}
    for shard in set(shard_of.values()):
        write({name: state[name] for name in state if shard_of[name] == shard}, f"{folder}/{shard}")
    Path(folder, index).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    Path(folder, "config.json").write_text("{}")


def assorted():
    tensors = {name: torch.arange(6).view(2, 3).to(dtype) for name, dtype in DTYPES.items()}
    return tensors | {
        "transposed": torch.arange(12).view(3, 4).t()[1:],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "scalar": nn.Parameter(torch.tensor(2.5)),
        "empty": torch.zeros(0, 3),
    }


def write():
    torch.manual_seed(0)
    net, x = Net(), torch.randn(4, 5)
    state = net.state_dict()
    torch.save({"input": x, "output": net(x).detach()}, "example.pt")
    torch.save(state, "state.pt")
    torch.save(state, "protocol5.pt", pickle_protocol=5)
    torch.save(state, "legacy.bin", _use_new_zipfile_serialization=False)
    torch.save(net, "module.pt")
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    extras = {"options": argparse.Namespace(lr=0.1, tags={"a"}), "seed": 1 << 70, "path": Path("a"), "raw": b"\xff"}
    torch.save({"model": wrapped, "optimizer": torch.optim.Adam(net.parameters()).state_dict(), **extras}, "nested.pt")
    torch.save(assorted() | {"sparse": torch.eye(2).to_sparse()}, "assorted.pt")
    script(Counting()).save("scripted.pt")
    write_safetensors(state, "unaligned.safetensors")
    write_shards(state, "sharded", "model.safetensors.index.json", write_safetensors)
    write_shards(state, "sharded_bin", "pytorch_model.bin.index.json", torch.save)

    with zipfile.ZipFile("state.pt") as plain, zipfile.ZipFile("deflated.pt", "w", zipfile.ZIP_DEFLATED) as deflated:
        for name in plain.namelist():
            deflated.writestr(name, plain.read(name))
    Path("pointer.safetensors").write_text("version https://git-lfs.example/spec/v1\n")
    with Path("huge.safetensors").open("wb") as huge:
        huge.write(struct.pack("<Q", 1 << 30) + b"{")
        huge.truncate(2 << 30)
    Path("foreign").mkdir()
    torch.save(state, "foreign/checkpoint_5.pt")
    torch.serialization.set_crc32_options(False)
    torch.save(state, "no_crc.pt")


def check():
    content = Path("out/assorted.safetensors").read_bytes()
    (size,) = struct.unpack_from("<Q", content)
    header, data = json.loads(content[8 : 8 + size]), content[8 + size :]
    assert header.pop("__metadata__") == {"format": "pt"} and header.keys() == assorted().keys()
    for name, tensor in assorted().items():
        entry = header[name]
        assert (DTYPES[entry["dtype"]], entry["shape"]) == (tensor.dtype, list(tensor.shape)), name
        assert data[slice(*entry["data_offsets"])] == bytes_of(tensor.detach()), name


check() if sys.argv[1:] == ["check"] else write()
