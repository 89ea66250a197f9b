"""The inverse hyperbolic sine, in a form that LLVM vectorises. NumPy's is scalar before AVX-512."""

import numpy as np

from distad.arrays import Floats
from distad.kernels.compiler import kernel

# The bits of sqrt(0.5), and those of 2 ** 52, whose mantissa can hold an exponent as an integer.
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_TWO_POWER_52_BITS = 0x4330000000000000
_MAX_ARGUMENT = 1e150


@kernel(fastmath={"contract"})
def apply_asinh(values: Floats) -> None:
    """In place, with an absolute error below 1e-10. NaN stays NaN."""
    for index in range(len(values)):
        value = values[index]
        size = min(abs(value), _MAX_ARGUMENT)
        bits = np.float64(size + np.sqrt(size * size + 1.0)).view(np.int64)
        # The argument of the logarithm is mantissa * 2 ** exponent, with mantissa near 1.
        exponent = np.int64(np.uint64(bits - _ROOT_HALF_BITS) >> np.uint64(52))
        mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
        power = np.int64(exponent | _TWO_POWER_52_BITS).view(np.float64) - 2.0**52
        s = (mantissa - 1.0) / (mantissa + 1.0)
        t = s * s
        series = 2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9 + t * (2 / 11)))))
        result = np.copysign(power * np.log(2.0) + s * series, value)
        values[index] = result if value == value else value
