"""The moduli, and the tables that the kernels need of them."""

import math

import numpy as np

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193)
COUNTS = (14, 15, 16)  # a product takes this many of the first moduli; the index is its "choice"
USUAL_COUNT = 15  # for ordinary data, which passes the test with 14
MAX_DEPTH = 32768  # sums of this many products of bytes stay below 2^31


def tables() -> dict[str, object]:
    """Return the tables as parameters of the .cl files, whose openings describe them."""
    products = [math.prod(MODULI[:count]) for count in COUNTS]
    shifts = [127 - product.bit_length() for product in products]
    scaled = [product << shift for product, shift in zip(products, shifts, strict=True)]
    return {
        "DIVISORS": [[-(-(2**39) // modulus), 2**32 - modulus] for modulus in MODULI],
        "BYTE_WEIGHTS": [_byte_weights(modulus) for modulus in MODULI],
        "NORM_LIMITS": [int(np.float32(0.49 * product).view(np.int32)) for product in products],
        "CRT_SHIFTS": shifts,
        "CRT_WEIGHTS": list(map(_crt_weights, products, shifts)),
        "CRT_COMPLEMENTS": [_limbs(2**128 - product) for product in scaled],
        "CRT_RECIPROCALS": [2**156 // product for product in scaled],
    }


def _byte_weights(modulus: int) -> list[int]:
    powers = bytes(pow(256, i, modulus) for i in range(8))
    return [*np.frombuffer(powers, "<u4").tolist(), -(2**63) % modulus]


def _crt_weights(product: int, shift: int) -> list[list[int]]:
    """Return weights that are 1 modulo their own modulus and 0 modulo the others; 0 if unused."""
    weights = [0 if product % p else product // p * pow(product // p, -1, p) for p in MODULI]
    limbs = np.array([_limbs(weight << shift) for weight in weights])
    return list((limbs[0::2] | limbs[1::2] << 16).tolist())


def _limbs(value: int) -> list[int]:
    return [value >> bit & 0xFFFF for bit in range(0, 128, 16)]
