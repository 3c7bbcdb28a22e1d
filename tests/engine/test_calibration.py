"""What calibration measures, on a simulated host with a clock of its own."""

from types import SimpleNamespace

import pytest

from caldgemm.engine import calibration

COPY_PER_THREAD, ADD_COST = 5e9, 1.5


class SpinningHost:
    """Its copies run at half speed while BLAS's threads spin after a product."""

    def __init__(self, spin_seconds):
        self.now, self._idle_at, self._spin_seconds = 0.0, 0.0, spin_seconds

    def multiply(self, *_):
        self.now += 0.02
        self._idle_at = self.now + self._spin_seconds

    def copiers(self, threads):
        def merge(target, source, beta):
            slowdown = (2 if self.now < self._idle_at else 1) * (ADD_COST if beta else 1)
            self.now += slowdown * source.nbytes / (threads * COPY_PER_THREAD)

        return SimpleNamespace(merge=merge, close=lambda: None)


@pytest.mark.parametrize("spin_seconds", [0.0, 0.03, 0.13, 0.2])
def test_the_copy_rates_are_those_of_a_host_whose_blas_is_idle(monkeypatch, spin_seconds):
    host = SpinningHost(spin_seconds)
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=lambda: host.now))
    monkeypatch.setattr(calibration, "RUNTIME", SimpleNamespace(without_fork=host.multiply))
    monkeypatch.setattr(calibration, "Copiers", host.copiers)
    rates = calibration.measure_host(threads=16, blas_threads=16)
    found = rates.copy_per_thread, rates.copy_total, rates.add_cost
    assert found == pytest.approx((COPY_PER_THREAD, 16 * COPY_PER_THREAD, ADD_COST))
