"""FP64 products emulated on INT8 units, wherever a certificate proves them accurate.

It is the Ozaki scheme II. docs/accuracy.md has the method and the proof.
"""

from caldgemm.families.ozaki.kernel import OzakiKernel
from caldgemm.families.ozaki.variants import Mma, Ozaki, PortableInt8, Wgmma, candidates

__all__ = ["Mma", "Ozaki", "OzakiKernel", "PortableInt8", "Wgmma", "candidates"]
