"""Times PyTorch's transfers and safetensors' load_file, to stand beside the Rust benchmarks.

Usage: python3 benches/peers.py ROWS.jsonl CHECKPOINT

Appends rows as `targets --json` does, and leaves at CHECKPOINT the file that it loaded, for the
`checkpoint` example to load too.
"""

import json
import statistics
import sys
import time

import torch
from safetensors.torch import load_file, save_file

rows, checkpoint = sys.argv[1:]
SIZE = 1 << 30


def seconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def report(what, peer, size, call):
    first, *rest = (seconds(call) for _ in range(4))
    median = statistics.median(rest)
    print(f"{what:<14} {peer:<24} {median * 1e3:8.1f} ms {size / median / 1e9:6.1f} GB/s, first call {first * 1e3:.1f} ms")
    with open(rows, "a") as file:
        row = {"suite": "peers", "what": what, "bytes": size, "peer": peer, "peer_seconds": median}
        print(json.dumps(row), file=file)


on_card = torch.randint(256, (SIZE,), dtype=torch.uint8, device="cuda")
data = on_card.cpu()
out = torch.ones_like(data)
report("write 1 GiB", "PyTorch", SIZE, lambda: on_card.copy_(data))
report("write 1 GiB", "PyTorch, pin_memory()", SIZE, lambda: on_card.copy_(data.pin_memory()))
report("read 1 GiB", "PyTorch", SIZE, lambda: out.copy_(on_card))
report("to_vec 1 GiB", "PyTorch", SIZE, on_card.cpu)
assert torch.equal(out, data)

# The tensors of a small transformer: a few large matrices in each layer, and some small vectors.
WIDTH = 2048
shapes = {"embedding": (32000, WIDTH)}
for layer in range(10):
    shapes |= {f"{layer}.{name}": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"{layer}.{name}": (5632, WIDTH) for name in ("gate", "up", "down")}
    shapes |= {f"{layer}.{name}": (WIDTH,) for name in ("norm1", "norm2")}
tensors = {name: torch.randn(shape, dtype=torch.float16, device="cuda") for name, shape in shapes.items()}
save_file(tensors, checkpoint)
size = sum(tensor.nbytes for tensor in tensors.values())
report("checkpoint", "safetensors load_file", size, lambda: load_file(checkpoint, device="cuda"))
