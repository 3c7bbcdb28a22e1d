"""A least-squares fit of tensors that stay on the GPU, timed with caldgemm and with PyTorch alone.

python examples/on_the_gpu.py 16000
"""

import argparse
import time

import torch

import caldgemm
import caldgemm.linalg


def with_caldgemm(features, targets):
    gram, moments = caldgemm.matmul(features.T, features), caldgemm.matmul(features.T, targets)
    return caldgemm.linalg.cho_solve(caldgemm.linalg.cho_factor(gram), moments)


def with_pytorch(features, targets):
    return torch.cholesky_solve(features.T @ targets, torch.linalg.cholesky(features.T @ features))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("features", type=int)
count = parser.parse_args().features

place = {"dtype": torch.float64, "device": "cuda" if torch.cuda.is_available() else "cpu"}
features, weights = torch.randn(2 * count, count, **place), torch.randn(count, count // 2, **place)
targets = features @ weights

for fit in with_caldgemm, with_pytorch:
    for _ in range(2):  # the first call also builds kernels
        start = time.perf_counter()
        error = float((fit(features, targets) - weights).abs().max())
        seconds = time.perf_counter() - start
    print(f"{fit.__name__}: error {error:.1e}, {seconds:.2f} s")
