"""caldgemm beside cuBLASXt, PyTorch, CuPy, NumPy, cuBLAS and CLBlast, as Markdown tables.

Rates are in TFLOP/s: the median, and half the range of the runs. Every result is verified.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import host_to_host
import peers
import small_products
from harness import Arena, run_script
from on_device import race_kernels
from roofline import Ceilings

from caldgemm import Config
from caldgemm.backends.selection import chosen_devices
from caldgemm.system import topology

ROWS = ("8192", "16384", "32768", "update", "deep", "tall")
PARTS = ("small", "kernels", "memory", *ROWS, "resident", "shapes")
_COLOURS = {
    "caldgemm": "#1f6feb",
    "cuBLASXt": "#57a773",
    "PyTorch": "#e8833a",
    "CuPy": "#9a7fd1",
    peers.EMULATED: "#8b949e",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run")
    parser.add_argument("--memory", choices=("pinned", "plain"), help="one kind of host memory")
    parser.add_argument("--no-peers", action="store_true", help="time caldgemm alone in the rows")
    parser.add_argument(
        "--scale", type=int, default=1, help="divide every size by this, to try the script"
    )
    parser.add_argument("--chart", type=Path, help="draw the rows into this PNG file")
    options = parser.parse_args()
    parts, scale = options.only, options.scale

    if scale > 1:
        print(f"Every size is divided by {scale}, so the aims do not apply.")
    if "small" in parts:
        small_products.race_numpy(largest=4096 // scale)
        small_products.first_call(4096 // scale)
    if set(parts) == {"small"}:
        return
    device = chosen_devices(Config(use_blas=False))[0]
    ceilings = Ceilings.measure(device)
    cores = topology.thread_budget(topology.allowed_cores())
    print(f"\n{device.name}, driver {device.driver}, {cores} cores: {ceilings}")

    kinds = [
        pinned for pinned in (True, False) if options.memory != ("plain" if pinned else "pinned")
    ]
    cases = host_to_host.cases(scale)
    sizes = {case.name: case.workload for case in cases}
    sizes |= {"kernels": sizes["8192"], "memory": sizes["32768"], "resident": sizes["32768"]}
    sizes["shapes"] = host_to_host.product(17011, 17011, 17011, scale)
    needed = [sizes[part] for part in parts if part in sizes]
    arenas = {pinned: Arena(needed, pinned) for pinned in kinds}
    if True in arenas:
        peers.share_pin(arenas[True].memory)

    if "kernels" in parts:
        race_kernels(device, arenas[kinds[0]].operands(sizes["kernels"]))
    if "memory" in parts and False in arenas:
        host_to_host.host_memory(arenas[False].operands(sizes["memory"]))
    if rows := [case for case in cases if case.name in parts and case.workload.pinned in kinds]:
        results = host_to_host.race_peers(rows, arenas, ceilings, not options.no_peers)
        if options.chart:
            draw(results, device.name, options.chart)
    if "shapes" in parts:
        host_to_host.awkward_shapes(arenas, scale)
    if "resident" in parts and True in arenas:
        host_to_host.against_resident_cublas(arenas[True].operands(sizes["resident"]))


def draw(results: Sequence[host_to_host.Result], device_name: str, path: Path) -> None:
    from matplotlib.figure import Figure

    kinds = list(dict.fromkeys(result.case.workload.pinned for result in results))
    figure = Figure(figsize=(6 * len(kinds), 4), layout="constrained")
    for axes, pinned in zip(
        figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True
    ):
        rows = [result for result in results if result.case.workload.pinned == pinned]
        for place, (name, colour) in enumerate(_COLOURS.items()):
            ran = [(x, row.timings[name]) for x, row in enumerate(rows) if name in row.timings]
            lefts, heights = (
                [x + (place - 2) * 0.17 for x, _ in ran],
                [t.teraflops for _, t in ran],
            )
            if ran:
                bars = axes.bar(lefts, heights, 0.16, color=colour, label=name)
                axes.bar_label(bars, fmt="%.3g", fontsize=6, padding=2, rotation=90)
        names = [row.case.name + "³" * row.case.name.isdigit() for row in rows]
        axes.set_xticks(range(len(rows)), names)
        axes.set_title("Pinned arrays" if pinned else "Plain NumPy arrays")
        axes.margins(y=0.12)  # room for the labels
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("TFLOP/s, host to host")
    figure.axes[-1].legend(frameon=False)
    figure.suptitle(device_name)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    run_script(main, without_gpu="--scale 32, on PoCL")
