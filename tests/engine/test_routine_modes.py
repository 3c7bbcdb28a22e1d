"""Triangles and complex products get all that a real product gets: modes, kernels and recovery."""

import itertools
import tracemalloc
import warnings

import numpy as np
import pytest
from support import integers, opencl_engine
from support.faults import Saboteur
from support.plugins import EXAMPLES

from caldgemm import Config, DeviceError, Engine, PartialResultError
from caldgemm.cpu import blas, copiers
from caldgemm.execution.watch import Watch, watching
from caldgemm.planning import blas_pieces, device_plans

assert_equal = np.testing.assert_array_equal
EPSILON = np.finfo(float).eps


def dsyrk_case(n, k):
    """Return C, a function that updates it in place, and the result."""
    a, c = integers(n, k, 1), np.asfortranarray(integers(n, n, 2))
    expected = np.where(np.tri(n, dtype=bool), 2 * a @ a.T - 3 * c, c)
    return c, lambda engine, c: engine.dsyrk(2, a, -3, c, lower=True, overwrite_c=True), expected


def gram_case(n, k):
    a = integers(k, n, 1)
    return np.full((n, n), np.nan), lambda engine, c: engine.matmul(a.T, a, out=c), a.T @ a


def zgemm_case(n, k):
    shapes = (k, n), (k, n // 2), (n, n // 2)
    a, b, c = (integers(*shape, 1) + 1j * integers(*shape, 2) for shape in shapes)
    expected = (2 - 1j) * a.conj().T @ b + 3j * c
    return c, lambda engine, c: engine.zgemm(2 - 1j, a, b, 3j, c, 2, 0, True), expected


@pytest.fixture(params=[dsyrk_case, gram_case, zgemm_case])
def case(request):
    return request.param


def checked(engine, case, n, k):
    c, run, expected = case(n, k)
    run(engine, c)
    assert_equal(c, expected)
    return engine.last_report


@pytest.mark.parametrize(
    "mode",
    [
        {"output": "host"},
        {"overlap": False},
        {"simple_queuing": False, "bbuffers": 1},
        {"preallocate": 2},
        {"emulation": True},
        {"plugin": EXAMPLES / "python_example.py"},
    ],
    ids=lambda mode: next(iter(mode)),
)
def test_every_mode_and_kernel_serves(device, case, mode):
    with opencl_engine(device, tile=32, k_tile=24, **mode) as engine:
        report = checked(engine, case, 70, 40)
    assert report.workers[0].emulated_flops == ("emulation" in mode) * report.flops


def test_a_small_budget_is_kept_and_the_plan_counts_the_bytes(device, case):
    with opencl_engine(device, device_memory=1 << 20) as engine, watching(Watch()) as watch:
        report = checked(engine, case, 400, 300)
    assert report.peak_device_bytes <= 1 << 20
    assert report.bytes_to_device == watch.plans[0].bytes_to_device > 8 * 400 * 300


@pytest.mark.parametrize("mode", [{}, {"gpu_c": False}, {"emulation": True}], ids=str)
@pytest.mark.parametrize("case", [dsyrk_case, gram_case])
def test_a_gram_matrix_sends_its_operand_once(device, case, mode):
    with opencl_engine(device, tile=32, k_tile=16, **mode) as engine, watching(Watch()) as watch:
        report = checked(engine, case, 150, 40)
    assert report.bytes_to_device == watch.plans[0].bytes_to_device == 8 * 150 * 40
    assert report.workers[0].tiles == 15


def test_kept_real_operands_serve_gram_and_complex_products(device):
    a, z = integers(60, 40), integers(40, 30, 1) + 1j * integers(40, 30, 2)
    with opencl_engine(device, tile=32) as engine, engine.kept(a):
        for sent in (a.nbytes, 0):
            assert_equal(engine.matmul(a.T, a), a.T @ a)
            assert engine.last_report.bytes_to_device == sent
        assert_equal(engine.matmul(a, z), a @ z)
        assert engine.last_report.bytes_to_device == z.nbytes
        assert_equal(engine.matmul(z.T, a.T), z.T @ a.T)


@pytest.mark.parametrize("chunk_bytes", [8 * 22, 8 * 203])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_staging_may_cut_a_panel_or_a_tile_anywhere(monkeypatch, case, chunk_bytes, is_compiled):
    monkeypatch.setattr(device_plans, "STAGING_CHUNK_BYTES", chunk_bytes)
    if not is_compiled:
        monkeypatch.setattr(copiers, "compiled", copiers.Compiled)
    with opencl_engine(tile=30, k_tile=30 + chunk_bytes, gpu_c=False) as engine:
        checked(engine, case, 44, 17)


@pytest.mark.parametrize("has_cblas", [True, False])
def test_blas_may_cut_a_tile_into_pieces_along_every_axis(monkeypatch, case, has_cblas):
    monkeypatch.setattr(blas_pieces, "_THINNEST_EDGE", 20)
    if not has_cblas:
        monkeypatch.setattr(blas, "_numpy_routine", lambda name: None)
    with Engine(Config(devices="none", blas_threads=1)) as engine:
        for flops in (40_000, 4_000):
            monkeypatch.setattr(blas_pieces, "PIECE_FLOPS_PER_THREAD", flops)
            checked(engine, case, 75, 31)


@pytest.mark.parametrize("use_blas", [None, False])
def test_beta_is_applied_once_after_a_fault_at_any_step(monkeypatch, case, use_blas):
    saboteur, (old, run, expected) = Saboteur(monkeypatch), case(24, 6)
    errors = set()
    for position in itertools.count():
        c, wanted = old.copy("K"), expected.copy()
        with opencl_engine(use_blas=use_blas, tile=16) as engine, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            saboteur.arm(position)
            try:
                run(engine, c)
            except DeviceError as error:
                errors.add(type(error))
                assert not getattr(error, "damaged", ())
                for block in getattr(error, "untouched", [...]):
                    wanted[block] = old[block]
        assert_equal(c, wanted)
        if saboteur.failed is None:
            break
    assert position > 15
    assert errors == (set() if use_blas is None else {DeviceError, PartialResultError})


@pytest.mark.parametrize("emulation", [False, True])
def test_random_data_meets_the_bound_of_four_real_products(device, emulation):
    k = 300
    real, imaginary = np.random.default_rng(0).standard_normal((2, 2, 64, k))
    a, b = real + 1j * imaginary * 1e-3  # so that the small parts must be accurate by themselves
    exact = a.astype(np.clongdouble) @ b.T
    ar, ai, br, bi = map(abs, (a.real, a.imag, b.real.T, b.imag.T))
    with opencl_engine(device, emulation=emulation) as engine:
        error = engine.matmul(a, b.T) - exact
        gram = engine.matmul(ar, ar.T)
        assert bool(engine.last_report.workers[0].emulated_flops) == emulation
    assert (abs(error.real) <= (2 * k + 2) * EPSILON * (ar @ br + ai @ bi)).all()
    assert (abs(error.imag) <= (2 * k + 2) * EPSILON * (ar @ bi + ai @ br)).all()
    np.testing.assert_allclose(gram, ar.astype(np.longdouble) @ ar.T, rtol=(k + 2) * EPSILON)
    assert_equal(gram, gram.T)


def test_complex_operands_are_not_expanded_whole(device):
    a, b, c = np.ones((3, 700, 700), complex)
    with opencl_engine(device, tile=256, k_tile=256, emulation=False) as engine:
        engine.zgemm(1, a, b, 0, c, 2, 2, overwrite_c=True)
        tracemalloc.start()
        engine.zgemm(1j, a, b, 0, c, 2, 2, overwrite_c=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < b.nbytes / 2
    assert (c == 700j).all()
