"""One device's INT8 kernel, built only once a plan wants it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from caldgemm.engine import calibration, set_up
from caldgemm.errors import BuildError, DeviceError
from caldgemm.execution.device_state import DeviceState
from caldgemm.planning import corrections
from caldgemm.planning.facts import DeviceFacts, EmulationFacts, EmulationRates
from caldgemm.planning.plan import DevicePlan
from caldgemm.report import WorkerReport
from caldgemm.system.cache import Record
from caldgemm.system.lifecycle import RUNTIME

if TYPE_CHECKING:
    from caldgemm.families.ozaki import Ozaki

_log = logging.getLogger(__name__)

# Until it is measured, a GPU's kernel is taken to gain this much at least, so that it gets a trial.
_HOPED_GAIN = 2.0


class Emulator:
    """A kernel whose plans rest on stored or guessed rates, until its own are measured."""

    def __init__(self, state: DeviceState, variants: Sequence[Ozaki]) -> None:
        self._state, self._variants = state, list(variants)  # the first is in force
        self._measured: EmulationRates | None = None
        self._has_recalled = False
        self.failure: str | None = None  # why no variant is left
        self.is_measuring = False  # in the background, so that calls keep off the device

    def facts(self, native: DeviceFacts, measured: bool) -> DeviceFacts | None:
        """Describe the device as it emulates, without building anything."""
        if not (variants := self._variants):
            return None
        variant, device = variants[0], self._state.device
        if measured and (self._measured or not self._has_recalled):  # they may expire
            self._measured = calibration.recalled(self._record(variant), EmulationRates)
            self._has_recalled = True
        rates = self._measured if measured else None
        rates = rates or calibration.nominal_emulation_rates(device, variant.nominal_flops(device))
        if self._needs_rates(measured) and not native.is_cpu:
            hoped = _HOPED_GAIN * native.rates.kernel_flops
            rates = replace(rates, kernel_flops=max(rates.kernel_flops, hoped))
        return replace(
            native,
            kernel=variant.facts_for(native.kernel),
            rates=replace(native.rates, kernel_flops=rates.kernel_flops),
            emulation=EmulationFacts(rates, variant.residues),
        )

    def is_ready(self, measured: bool) -> bool:
        is_built = self._state.emulating_kernel is not None
        return is_built and not self._needs_rates(measured)

    def prepare(self, measured: bool) -> None:
        """Build and measure the variant in force, or else drop it."""
        self._state.feeder.call(partial(RUNTIME.without_fork, self._prepare, measured))

    def prepare_beside(self) -> None:
        """Do likewise, but compile on this thread, so that the feeder can go on multiplying."""
        state = self._state
        for variant in self._variants[:1] if state.emulating_kernel is None else []:
            with suppress(DeviceError):  # `prepare` meets it again, and deals with it
                RUNTIME.without_fork(variant.build_unchecked, state.target, state.kernel())
        try:
            self.is_measuring = self._needs_rates(measured=True)
            self.prepare(measured=True)
        finally:
            self.is_measuring = False

    def correct(self, plan: DevicePlan, seen: WorkerReport) -> None:
        if (rates := self._measured) and self._variants:
            self._measured = corrections.emulation_rates(rates, plan, seen)
            if self._measured != rates:
                calibration.correct(self._record(self._variants[0]), self._measured)

    def forget_rates(self) -> None:
        self._measured = None
        for variant in self._variants[:1]:
            calibration.forget(self._record(variant))

    def _prepare(self, measured: bool) -> None:
        state = self._state
        if self._variants and state.emulating_kernel is None:
            try:
                state.emulating_kernel = self._variants[0].build(state.target, state.kernel())
            except BuildError as error:
                _log.warning("trying the next kernel, since %s", error)
                self._variants, self._measured, self._has_recalled = self._variants[1:], None, False
                if not self._variants:
                    self.failure = f"nothing is emulated, since {str(error).splitlines()[0]}"
                return  # the next variant may be too slow to be worth building
        if state.emulating_kernel is not None and self._needs_rates(measured):
            record = self._record(self._variants[0])
            state.free_buffers()  # measuring may take the whole budget
            setup = state.link(), state.emulating_kernel, state.budget_bytes
            measure = partial(calibration.measure_emulation, *setup)
            self._measured = calibration.remembered(record, EmulationRates, measure)
        if measured:
            set_up.note_taken(set_up.EMULATION)

    def _needs_rates(self, measured: bool) -> bool:
        can_measure = self._state.budget_bytes >= calibration.LEAST_BUDGET_BYTES
        return measured and can_measure and self._measured is None

    def _record(self, variant: Ozaki) -> Record:
        facts = variant.facts_for(self._state.kernel().facts)
        return calibration.device_record(self._state.device, facts)
