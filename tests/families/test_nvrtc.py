"""These tests compile every kernel with NVRTC, which needs no GPU, and see that it fits."""

import importlib.util
import re
from dataclasses import asdict

import pytest
from support import require

from caldgemm.errors import BuildError
from caldgemm.families.cpu import Cpu
from caldgemm.families.ozaki import Mma, PortableInt8, Wgmma
from caldgemm.families.portable import Portable
from caldgemm.families.tensor_core import TensorCore
from caldgemm.interfaces.context import KERNEL_FOLDER

REGISTERS = 65536  # of a multiprocessor
# A multiprocessor's local memory, in KiB. The system takes 1 for each work-group.
LOCAL_KIB = {"sm_80": 164, "sm_86": 100, "sm_89": 100, "sm_90a": 228, "sm_120": 100}


def compiler():
    require(importlib.util.find_spec("cuda"), "the extra caldgemm[cuda13]")
    return importlib.import_module("caldgemm.backends.cuda.compiler")


def compile_log(source, architecture, local_limit=48 << 10, **defines):
    defines["LOCAL_LIMIT"] = local_limit
    options = ["--ptxas-options=-v", "--no-cache"]
    image, log = compiler().compile_source(source, defines, architecture, options)
    assert image.startswith(b"\x7fELF")
    return log


def resources(log):
    """For each kernel, its spilled bytes and its registers."""
    pattern = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    return {name: (int(x), int(y)) for name, x, y in re.findall(pattern, log, re.DOTALL)}


@pytest.mark.parametrize(
    ("variant", "architecture"),
    [(Wgmma(), "sm_90a"), *((Mma(), architecture) for architecture in LOCAL_KIB)],
    ids=lambda value: getattr(value, "name", value),
)
def test_products_fit_a_multiprocessor(variant, architecture):
    groups, items = variant.block.groups_per_unit, variant.block.group_items
    local_limit = (LOCAL_KIB[architecture] // groups - 1) * 1024
    log = compile_log(variant.sources()[1], architecture, local_limit)
    assert "Performance Loss" not in log  # ptxas says so when it serialises wgmma
    # The certificate keeps a few addresses in memory while it multiplies levels, which is rare.
    for name, spills_allowed in (("products", 0), ("certify", 64)):
        spilled, registers = resources(log)[name]
        assert spilled <= spills_allowed
        assert groups * items * registers <= REGISTERS


def test_too_much_local_memory_would_be_noticed():
    with pytest.raises(BuildError, match="too much local memory"):
        compile_log(Mma(stages=5).sources()[1], "sm_86", 99 * 1024)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_packing_and_reconstruction_do_not_spill(architecture):
    kernels = resources(compile_log(Mma().sources()[0], architecture))
    spills = {name: spilled for name, (spilled, _) in kernels.items()}
    names = "statistics", "residues", "reconstruct", "strassen_sums", "strassen_reconstruct"
    assert spills == dict.fromkeys(names, 0)


def test_the_portable_integer_products_compile():
    assert "products" in resources(compile_log(PortableInt8(dot="PTX").sources()[1], "sm_75"))


@pytest.mark.parametrize("grouping", [{}, {"GROUPED": 1}], ids=["single", "grouped"])
@pytest.mark.parametrize(
    ("variant", "architecture", "local_bytes"),
    [
        (TensorCore("M16N8K8"), "sm_90", 0),
        (TensorCore("M8N8K4"), "sm_80", 0),
        (TensorCore("STAND_IN", 1, 1), "sm_75", 1536),
        (Portable(8, 8, 8, 8, 2, 16), "sm_89", 32768),
        (Cpu(), "sm_90", 0),
        (Portable(width=1), "sm_75", 16384),
        (Portable(width=4), "sm_120", 16384),
    ],
    ids=str,
)
def test_native_kernels_keep_their_sums_in_registers(variant, architecture, local_bytes, grouping):
    defines = {name.upper(): value for name, value in asdict(variant).items()} | grouping
    source = (KERNEL_FOLDER / f"{variant.family}.cl").read_text()
    log = compile_log(source, architecture, **defines)
    assert shared_bytes(log) == {local_bytes} - {0}
    assert resources(log)["multiply"][0] == 0 or "STAND_IN" in defines.values()


@pytest.mark.parametrize(
    "layout", ["DEPTH_CONTIGUOUS", "EXTENT_CONTIGUOUS", "STRIPS", "FRAGMENTS_A", "FRAGMENTS_B"]
)
def test_packing_turns_its_patch_in_local_memory(layout):
    source = (KERNEL_FOLDER / "pack.cl").read_text()
    defines = {"LAYOUT": layout, "STRIP": 64, "GROUP_ROWS": 8}
    log = compile_log(source, "sm_90", **defines)
    assert resources(log).keys() == {"pack_guarded", "pack_exact_fit"}
    assert shared_bytes(log) == {32 * 33 * 8}
    log = compile_log(source, "sm_90", **defines, EXACT_RANGE=1, GROUPED=1)
    assert resources(log).keys() == {"pack_unrounded"}


def test_a_card_that_nvrtc_does_not_know_gets_ptx_if_it_is_newer():
    architecture_for = compiler().architecture_for
    assert [architecture_for(card) for card in ((9, 0), (3, 0))] == ["sm_90", None]
    source = "__kernel void twice(__global double* x) { x[get_global_id(0)] *= 2; }"
    assert b".entry twice" in compiler().compile_source(source, {}, architecture_for((99, 0)))[0]


def shared_bytes(log):
    return {int(size) for size in re.findall(r"(\d+) bytes smem", log)}


@pytest.mark.parametrize(
    ("instruction", "architecture"), [("M16N8K8", "sm_90"), ("M8N8K4", "sm_80"), ("PLAIN", "sm_75")]
)
def test_the_kernels_on_windows_spill_nothing(instruction, architecture):
    source = (KERNEL_FOLDER / "in_place.cl").read_text()
    found = resources(compile_log(source, architecture, INSTRUCTION=instruction))
    assert "multiply" in found and not any(spilled for spilled, _ in found.values())


@pytest.mark.parametrize(("rows", "architecture"), [(0, "sm_120"), (1, "sm_90"), (4, "sm_75")])
def test_a_leaf_of_lu_stays_in_registers(rows, architecture):
    source, items = (KERNEL_FOLDER / "lu_leaf.cl").read_text(), 512 if rows else 128
    defines = {"ROWS": rows, "WIDTH": 32 // (rows or 1), "ITEMS": items, "MOST_GROUPS": 512}
    spilled, registers = resources(compile_log(source, architecture, **defines))["factor"]
    assert not spilled and items * registers <= REGISTERS
