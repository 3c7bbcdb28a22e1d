"""What only PyTorch has: gradients, and tensors on the host."""

import re

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT, integers, opencl_engine, operands, run_python
from support.libraries import Place, place_named

import caldgemm
from caldgemm import linalg
from caldgemm.on_device.multiplier import Multiplier

torch = pytest.importorskip("torch")


@pytest.fixture(params=["host", "stand-in", "torch"])
def place(request, monkeypatch):
    if request.param == "host":
        return Place(torch, lambda array: torch.tensor(np.asarray(array)), opencl_engine)
    return place_named(request.param, monkeypatch)


def leaf(place, *shape, dtype=float):
    values = np.random.default_rng(shape).standard_normal((2, *shape))
    return place.put(values[0] + 1j * values[1] if dtype is complex else values[0]).requires_grad_()


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [((3, 4), (4, 2), float), ((2, 2, 3), (3, 2), float), ((2, 3), (3, 2), complex)],
    ids=["matrices", "stack", "complex"],
)
def test_gradcheck(place, left, right, dtype):
    inputs = leaf(place, *left, dtype=dtype), leaf(place, *right, dtype=dtype)
    with place.engine() as engine:
        assert torch.autograd.gradcheck(engine.matmul, inputs, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(engine.matmul, inputs, fast_mode=True)
        assert torch.autograd.gradcheck(lambda a: engine.matmul(a.mT, a), inputs[1])


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)], ids=str)
def test_the_backward_products_are_ours(place, needs, monkeypatch):
    a, b, weights = operands(40, 50, 60)
    x, y = (place.put(one).requires_grad_(need) for one, need in zip((a, b), needs, strict=True))
    flops, launch = [], Multiplier.launch
    with place.engine(emulation=True) as engine:
        loss = (engine.matmul(x, y) * place.put(weights)).sum()
        monkeypatch.setattr(
            Multiplier,
            "launch",
            lambda self: flops.append(self.unlaunched[0].flops) or launch(self),
        )
        loss.backward()
    assert sum(flops) == sum(needs) * 2 * 40 * 50 * 60
    for tensor, expected in ((x, weights @ b.T), (y, a.T @ weights)):
        assert not tensor.requires_grad or np.array_equal(place.get(tensor.grad), expected)


def test_transforms_and_sparse_tensors_are_pytorchs(place):
    a, b = place.put(integers(4, 4, 1)), place.put(integers(4, 4, 2))
    with place.engine() as engine:
        gradient = torch.func.grad(lambda x: engine.matmul(x, b).sum())(a)
        assert torch.equal(gradient, torch.ones_like(a) @ b.T)
        assert torch.equal(torch.vmap(engine.matmul, (0, None))(a[None], b)[0], a @ b)
        assert torch.equal(engine.matmul(a.to_sparse(), b), a @ b)
        assert torch.equal(torch.func.grad(lambda x: (engine.matmul(a, b) * x).sum())(a), a @ b)
        torch.sgn(engine.matmul(a.requires_grad_(), b)).sum().backward()  # a gradient of no memory
        assert not a.grad.any()


def test_the_other_functions_refuse_a_tensor_that_needs_a_gradient(place):
    a, needy = place.put(np.eye(3)), place.put(np.eye(3)).requires_grad_()
    for message, call in [
        ("dgemm computes no gradients, but b needs", lambda: caldgemm.dgemm(1.0, a, needy)),
        ("dgemm .* alpha needs", lambda: caldgemm.dgemm(needy[0, 0], a, a)),
        ("dsyrk .* c needs", lambda: caldgemm.dsyrk(1.0, a, 1.0, needy)),
        ("solve .* a needs", lambda: linalg.solve(needy, a)),
        ("cho_solve .* c_and_lower needs", lambda: linalg.cho_solve((needy, True), a)),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
        with torch.no_grad():
            assert call().shape == (3, 3)
    with place.engine() as engine, pytest.raises(RuntimeError, match="out="):
        engine.matmul(needy, a, out=torch.empty_like(a))


def test_autograd_notices_that_a_saved_tensor_was_overwritten(place):
    a, weights = place.put(np.eye(3)), place.put(np.eye(3)).requires_grad_()
    with place.engine() as engine:
        for overwrite in [
            lambda c: engine.matmul(a, a, out=c),
            lambda c: engine.dgemm(1.0, a, a, 1.0, c, overwrite_c=True),
        ]:
            loss = (weights * (saved := place.put(np.eye(3)))).sum()
            overwrite(saved)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_tensors_on_the_host_are_offloaded_and_come_back_as_tensors():
    a, b, c = operands(30, 30, 30)
    x, y, z = map(torch.tensor, (a, b, c))
    with opencl_engine() as engine:
        for call, expected in [
            (lambda: engine.matmul(x, y), a @ b),
            (lambda: engine.matmul(a, y.float()), a @ b),
            (lambda: engine.matmul(torch.stack([x, y]), y), np.stack([a, b]) @ b),
            (lambda: engine.matmul((x * 1j).conj(), y), -1j * a @ b),
            (lambda: engine.dgemm(2.0, x, b, 1.0, z), 2 * a @ b + c),
            (lambda: engine.dsyrk(1.0, x), np.triu(a @ a.T)),
            (lambda: linalg.solve(x, b, engine=engine), np.linalg.solve(a, b)),
            (lambda: linalg.slogdet(x, engine=engine).logabsdet, np.linalg.slogdet(a)[1]),
            (lambda: linalg.lu_factor(x, engine=engine)[1], scipy.linalg.lu_factor(a)[1]),
            (lambda: linalg.cho_solve((torch.eye(30).double(), True), b, engine=engine), b),
        ]:
            result = call()
            assert type(result) is torch.Tensor and engine.last_report.bytes_to_device
            assert_allclose(result.numpy(), expected, atol=1e-9)
        assert engine.dgemm(1.0, x, y, 1.0, z, overwrite_c=True) is z
        assert engine.matmul(x, y, out=c) is c
    assert_array_equal(z.numpy() - operands(30, 30, 30)[2], c)


def test_small_tensors_on_the_host_keep_numpys_rules():
    a, window = integers(7, 9), np.zeros((9, 9))[:7, :7]
    x = torch.tensor(a)
    assert caldgemm.matmul(x, x.T, out=window) is caldgemm.matmul(x, x.T, out=(window,)) is window
    assert_array_equal(window, a @ a.T)
    assert caldgemm.matmul(np.array([[2**24 + 1]]), torch.ones(1, 1)).item() == 2**24 + 1
    assert caldgemm.matmul(x, x.T, dtype=np.complex128).dtype == torch.complex128
    assert caldgemm.matmul(x.bfloat16(), x.T.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="mismatch"):
        caldgemm.matmul(x, x)


def test_tensors_in_two_places_are_refused():
    with pytest.raises(ValueError, match="belongs to PyTorch on meta, but out is not there"):
        caldgemm.matmul(torch.eye(2, device="meta"), torch.eye(2), out=torch.eye(2))


def test_neither_library_is_imported():
    run_python("""
        import sys, caldgemm, caldgemm.linalg
        caldgemm.matmul([1.0], [1.0]), caldgemm.dgemm(1, [[1]], [[1]]), caldgemm.linalg.inv([[1.0]])
        assert not {"torch", "cupy"} & set(sys.modules)
    """)


def test_the_example_fits_the_same_weights_both_ways():
    output = run_python(f"""
        import runpy, sys
        sys.argv[1:] = ["100"]
        runpy.run_path({str(ROOT / "examples" / "on_the_gpu.py")!r})
    """).stdout
    errors = re.findall(r"error (\S+),", output)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-10
