"""These tests cover the emulating kernel's indexing, ordering, memory and self-check."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pytest
from families.test_kernels import imagined_gpu, oclgrind_log
from support import integers, opencl_engine
from support.faults import wrap_command
from support.ozaki import Emulator, candidates_on, emulator_for, native_on, normal

from caldgemm.errors import BuildError
from caldgemm.families.ozaki import Mma, PortableInt8, Wgmma, candidates, certificate
from caldgemm.interfaces.emulation import Update, UpdatingProduct
from caldgemm.interfaces.matrix import DeviceMatrix
from caldgemm.plugins import KernelFacts


def panels_of(trial):
    return trial.step.a.panel, trial.step.b.panel


def assert_exact_in_every_orientation(emulator, m, n, k):
    a, b, c = integers(m, k, 1), integers(k, n, 2), integers(m, n, 3)
    for order_a, order_b, beta in [("C", "C", 0.0), ("F", "F", -2.0)]:
        step = emulator.step(np.asarray(a, order=order_a), np.asarray(b, order=order_b))
        assert step.certificate.moduli == 14
        result = step.result(3.0, beta, c if beta else np.nan)
        np.testing.assert_array_equal(result, 3 * a @ b + beta * c)


def test_variant_is_exact_across_blocks_bands_and_stages(emulator):
    block = emulator.kernel.block
    assert_exact_in_every_orientation(emulator, 18 * block.rows - 3, 2 * block.columns + 1, 70)
    assert_exact_in_every_orientation(emulator, block.rows + 1, 3, 2100)


def with_strassen(emulator):
    return Emulator(emulator.kernel.always_with_strassen(), emulator.target)


def test_strassen_is_exact_across_blocks_and_at_the_greatest_depth(emulator):
    block = emulator.kernel.block
    sizes = 6 * block.rows - 3, 4 * block.columns + 1, 700
    assert_exact_in_every_orientation(with_strassen(emulator), *sizes)
    assert_exact_in_every_orientation(emulator, block.rows + 1, block.columns + 1, 32768)


def test_strassen_gives_the_same_bits_for_every_number_of_moduli(emulator):
    facts = emulator.kernel.facts
    sizes = facts.row_multiple, facts.column_multiple  # so that no quarter is only padding
    _, expected = steps_in_every_form(emulator, *sizes)
    steps, _ = steps_in_every_form(with_strassen(emulator), *sizes)
    for step, result in zip(steps, expected, strict=True):
        np.testing.assert_array_equal(step.result(), result)


def uploaded(link, matrix):
    on_device = DeviceMatrix.in_rows(link.allocate(matrix.nbytes), matrix.shape)
    link.wait([link.upload(matrix, on_device)])
    return on_device


def downloaded(link, on_device):
    link.wait([link.download(matrix := np.empty(on_device.shape), on_device)])
    return matrix


@pytest.mark.parametrize("has_strassen", [False, True])
def test_nothing_above_a_diagonal_is_written_and_no_block_there_is_multiplied(
    emulator, has_strassen
):
    emulator = with_strassen(emulator) if has_strassen else emulator
    link, kernel, block = emulator.link, emulator.kernel, emulator.kernel.block
    m, n = 4 * block.columns - 3, 4 * block.columns - 5
    a, b, c = integers(m, 70, 1), integers(70, n, 2), integers(m, n, 3)
    step = emulator.step(a, b)
    left, right = panels_of(step)
    tops, lefts = np.ogrid[: left.extent : block.rows, : right.extent : block.columns]
    # With the first two, a block has exactly one element on the diagonal, or just none.
    for diagonal in (1, 0, 8, block.columns + 3):
        target = uploaded(link, c)
        scratch = uploaded(link, np.full((left.extent * 4, right.extent), np.pi))
        update = Update(target, -2.0, diagonal)
        product = UpdatingProduct(left, right, None, 3.0, 0.0, update)
        link.wait([link.multiply_certified(kernel, product, step.certificate, scratch.buffer)])
        expected = np.where(np.tri(m, n, diagonal), 3 * a @ b - 2 * c, c)
        np.testing.assert_array_equal(downloaded(link, target), expected)
        if not has_strassen:
            wanted_blocks = np.count_nonzero(lefts - (tops + block.rows - 1) <= diagonal)
            residue_bytes = 8 * np.count_nonzero(downloaded(link, scratch) != np.pi)
            assert wanted_blocks < block.count(left, right)
            assert residue_bytes == 14 * wanted_blocks * block.rows * block.columns


def test_a_product_waits_for_the_conversions_that_follow_its_certificate(device, monkeypatch):
    awaited = []

    def spying(command):
        def spy(link, kernel, product, certificate, scratch, wait_for):
            awaited.append([event in wait_for for event in certificate.conversions])
            return command(link, kernel, product, certificate, scratch, wait_for)

        return spy

    a, b = integers(128, 64, 1), integers(64, 64, 2)
    with opencl_engine(device, emulation=True, tile=64) as engine:
        engine.matmul(a, b)  # builds the kernel, whose self-check would be recorded
        wrap_command(monkeypatch, "multiply_certified", spying)
        np.testing.assert_array_equal(engine.matmul(a, b), a @ b)
    assert awaited == [[True, True], [True]]  # the second step has B's panel from the first


def test_every_candidate_passes_its_self_check(device):
    target, native = native_on(device)
    for variant in candidates_on(target):
        assert variant.build(target, native).facts == variant.facts_for(native.facts)


def test_portable_variant_is_exact_with_the_block_that_gpus_get():
    target, native = native_on("cpu:0")
    emulator = Emulator(PortableInt8().build(target, native), target)
    assert_exact_in_every_orientation(emulator, 130, 3, 70)


def test_memory_serves_a_smaller_panel_after_a_larger_one(emulator):
    a, b = normal(20, 100), normal(100, 30)
    step = emulator.step(a, b)
    expected = step.result()
    soiled = emulator.step(np.full((3 * panels_of(step)[0].extent, 500), np.nan), np.ones((500, 1)))
    soiled.result()
    step.step.a.slot.memory = panels_of(soiled)[0].memory
    step.run()
    np.testing.assert_array_equal(step.result(), expected)


@pytest.mark.parametrize(("depth", "element_bytes"), [(100, 9 + 16), (8193, 9 + 28)])
def test_panel_takes_what_the_facts_say_and_is_freed_when_dropped(emulator, depth, element_bytes):
    step, kernel = emulator.step(normal(20, depth), normal(depth, 30)), emulator.kernel
    step.result()
    assert kernel.facts.panel_element_bytes + kernel.residues.element_bytes(depth) == element_bytes
    panel = panels_of(step)[0]
    assert panel.memory.size == panel.extent * (
        panel.depth * element_bytes + kernel.residues.row_bytes
    )
    memory = weakref.ref(panel.memory)
    gc.disable()
    try:
        del step, panel
        assert memory() is None
    finally:
        gc.enable()


def steps_in_every_form(emulator, m=30, n=30):
    """The steps share a panel of A, and need it with 14, 15 and 16 moduli and natively."""
    a, dense = 1 + np.random.default_rng(0).random((m, 512)), normal(512, n)
    a[:, 0] /= 8  # only 16 moduli hold its last bit
    partners = [0 * dense, dense, np.eye(512, n), dense * 1e-300]
    steps = [emulator.step(a, b) for b in partners]
    assert [step.certificate.moduli for step in steps] == [14, 15, 16, 0]
    results = [step.result() for step in steps]
    shared = emulator.step(a, dense).step.a
    for step in steps:
        step.step.a = shared
    return steps, results


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 0, 2, 1)], ids=str)
def test_a_shared_panel_changes_its_form_from_step_to_step(emulator, order):
    steps, expected = steps_in_every_form(emulator)
    for index in order:
        np.testing.assert_array_equal(steps[index].result(), expected[index])


def test_certifying_does_not_block_and_a_certificate_may_be_dropped():
    emulator = emulator_for("cpu:0", "portable")
    queue, start = cl.CommandQueue(emulator.target.context), cl.UserEvent(emulator.target.context)
    step = emulator.step(normal(5, 70), normal(70, 5))
    try:
        cl.enqueue_barrier(queue, [start])
        for _ in range(50):
            last = emulator.kernel.certify(queue, *panels_of(step))
        assert last.event.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        start.set_status(cl.command_execution_status.COMPLETE)
    assert last.moduli == step.certificate.moduli != 0


def test_certificates_outlive_their_slots(device, monkeypatch):
    monkeypatch.setattr(certificate, "_SLOTS", 3)
    target, native = native_on(device)
    kernel = candidates_on(target)[0].build_unchecked(target, native)
    emulator = Emulator(kernel, target)
    steps = steps_in_every_form(emulator)[0] * 3
    certificates = [emulator.link.certify(kernel, *panels_of(step)) for step in steps]
    assert [one.moduli for one in certificates] == [14, 15, 16, 0] * 3


@pytest.mark.parametrize(
    ("lost_kernel", "message"),
    [
        ("_reconstruct", "its product of integers is wrong"),
        ("_strassen_reconstruct", "its product of integers is wrong"),
        ("_certify", "it certifies an inaccurate product"),
    ],
)
def test_variant_that_fails_its_self_check_is_refused(monkeypatch, lost_kernel, message):
    target, native = native_on("cpu:0")
    variant = candidates_on(target)[0]
    faulty = variant.build_unchecked(target, native)
    monkeypatch.setattr(faulty, lost_kernel, lambda queue, *_, **__: cl.enqueue_marker(queue))
    monkeypatch.setattr(PortableInt8, "build_unchecked", lambda *_: faulty)
    with pytest.raises(BuildError, match=message):
        variant.build(target, native)


def test_ptx_variant_is_refused_by_another_vendor():
    with pytest.raises(BuildError, match="does not build"):
        Wgmma().build(*native_on("cpu:0"))


MMA = Mma(), Mma(block_columns=128, stages=2)


def nvidia(major, minor):
    return imagined_gpu(capability=(major, minor), max_group_items=1024)


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (nvidia(9, 0), [Wgmma(), *MMA, PortableInt8(dot="PTX")]),
        (nvidia(12, 0), [*MMA, PortableInt8(dot="PTX")]),
        (nvidia(8, 6), [*MMA, PortableInt8(dot="PTX")]),
        (nvidia(7, 5), [PortableInt8(dot="PTX")]),
        (nvidia(6, 0), [PortableInt8()]),
        (imagined_gpu(has_integer_dot=True), [PortableInt8(dot="KHR"), PortableInt8()]),
        (imagined_gpu(max_group_items=64), []),
    ],
)
def test_candidates_follow_the_device(gpu, expected):
    assert candidates(gpu) == expected


def test_facts_suit_the_native_kernel_too():
    native = KernelFacts(name="any", row_multiple=48, column_multiple=64, depth_multiple=3)
    facts = Wgmma().facts_for(native)
    assert (facts.row_multiple, facts.column_multiple, facts.depth_multiple) == (768, 512, 768)
    assert (facts.name, facts.max_depth) == ("int8 wgmma", 32768)


def test_portable_variant_is_clean_under_oclgrind(tmp_path):
    code = """
        from support.ozaki import *
        from caldgemm.families.ozaki import PortableInt8
        from caldgemm.families.cpu import Cpu

        device = selection.select("oclgrind:all")[0]
        target = device.target()
        variant = PortableInt8(strip=32, block_columns=32, warp_rows=16)
        kernel = variant.build_unchecked(target, Cpu(2, 2, 4, 4).build(target))
        emulator = Emulator(kernel, target)
        a, b = normal(3, 60) * (np.arange(60) % 4 == 0), normal(60, 5)
        for scale, emulated in ((1, True), (1e-300, False)):
            step = emulator.step(a * scale, b)
            assert bool(step.certificate.moduli) == emulated
            load(step, a * scale, b)
        load(Emulator(kernel.always_with_strassen(), target).step(a, b), a, b)
    """
    assert oclgrind_log(tmp_path, code) == ""
