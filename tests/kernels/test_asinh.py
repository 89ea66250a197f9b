import numpy as np

from distad.kernels.asinh import apply_asinh


def test_asinh_equals_numpy_at_every_magnitude():
    magnitudes = np.append(np.geomspace(1e-20, 1e140, 5001), np.linspace(0, 4, 1001))
    values = np.concatenate([magnitudes, -magnitudes, [np.nan]])
    expected = np.arcsinh(values)
    apply_asinh(values)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-10)


def test_asinh_of_infinity_is_finite():
    values = np.array([np.inf, -np.inf])
    apply_asinh(values)
    assert 300 < values[0] == -values[1] < 400
