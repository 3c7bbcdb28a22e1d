"""One device's INT8 kernel, built only once a plan wants it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from caldgemm.engine import calibration
from caldgemm.errors import BuildError
from caldgemm.execution.device_state import DeviceState
from caldgemm.interfaces.emulation import EmulationVariant
from caldgemm.planning.facts import DeviceFacts, EmulationFacts, EmulationRates
from caldgemm.system.cache import Record

_log = logging.getLogger(__name__)


class Emulator:
    """A kernel whose plans rest on stored or nominal rates, until its own are measured."""

    def __init__(self, state: DeviceState, variants: Sequence[EmulationVariant]) -> None:
        self._state, self._variants = state, list(variants)  # the first is in force
        self._measured: EmulationRates | None = None
        self._has_recalled = False
        self.failure: str | None = None  # why no variant is left

    def facts(self, native: DeviceFacts, measured: bool) -> DeviceFacts | None:
        """Describe the device as it emulates, without building anything."""
        if not (variants := self._variants):
            return None
        variant = variants[0]
        if measured and not self._has_recalled:
            self._measured = calibration.recalled(self._record(variant), EmulationRates)
            self._has_recalled = True
        rates = self._measured if measured else None
        rates = rates or calibration.nominal_emulation_rates(self._state.device, variant)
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
        """On the feeder thread, build and measure the variant in force, or else drop it."""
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
            variant = self._variants[0]
            state.free_buffers()  # measuring may take the whole budget
            setup = state.link(), state.emulating_kernel, state.budget_bytes
            measure = partial(calibration.measure_emulation, *setup)
            self._measured = calibration.remembered(self._record(variant), EmulationRates, measure)

    def _needs_rates(self, measured: bool) -> bool:
        can_measure = self._state.budget_bytes >= calibration.LEAST_BUDGET_BYTES
        return measured and can_measure and self._measured is None

    def _record(self, variant: EmulationVariant) -> Record:
        facts = variant.facts_for(self._state.kernel().facts)
        return calibration.device_record(self._state.device, facts)
