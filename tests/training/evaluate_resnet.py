"""Evaluates a saved ResNet-18 on images in an .npz file, written anew from the paper and torchvision's layer names."""

import json
import sys

import numpy as np
import torch
import torch.nn.functional as F

weights = torch.load(sys.argv[1])["model"]
data = np.load(sys.argv[2])
unused = {name for name in weights if not name.endswith("num_batches_tracked")}


def take(name):
    unused.remove(name)
    return weights[name]


def convolve(x, convolution, norm, stride):
    kernel = take(f"{convolution}.weight")
    x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
    return F.batch_norm(x, *(take(f"{norm}.{part}") for part in ["running_mean", "running_var", "weight", "bias"]))


mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
x = (torch.from_numpy(data["images"]) / 255 - mean) / deviation
x = F.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
for layer in range(1, 5):
    for block in range(2):
        name, stride = f"layer{layer}.{block}", 2 if layer > 1 and block == 0 else 1
        inner = convolve(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        shortcut = x if stride == 1 else convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (convolve(inner, f"{name}.conv2", f"{name}.bn2", 1) + shortcut).relu()
scores = F.linear(x.mean((2, 3)), take("fc.weight"), take("fc.bias"))

assert not unused, unused
loss = F.cross_entropy(scores, torch.from_numpy(data["labels"]).long()).item()
parameters = sum(value.numel() for name, value in weights.items() if name.endswith(("weight", "bias")))
print(json.dumps({"loss": loss, "parameters": parameters}))
