"""Fit the minimax polynomials of polynomials.h.

python tools/fit_polynomials.py | clang-format > csrc/math/polynomials.h
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.dps = 80
GRID_POINTS = 1200
Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """Minimise max |weight * (P - target)|; `weight` turns P's error into the result's."""

    name: str
    meaning: str
    target: Function
    weight: Function
    float32: tuple[int, float, float]  # terms, interval
    float64: tuple[int, float, float]


def atanh_tail(z: mp.mpf) -> mp.mpf:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def coth_tail(z: mp.mpf) -> mp.mpf:
    return (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z


def scaled_erfc_tail(centred: mp.mpf) -> mp.mpf:
    q = centred + 0.5
    a = 3 * q / (1 - q)
    return (mp.exp(-a * a) / mp.erfc(a) - mp.sqrt(mp.pi) * a - 1) / q


def erfinv_ratio(w: mp.mpf) -> mp.mpf:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def stirling_tail(z: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def digamma_tail(z: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(z)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / z


def relative(name: str, meaning: str, target: Function, *sizes: tuple[int, float, float]) -> Fit:
    """For a polynomial that is a factor of the result."""
    return Fit(name, meaning, target, lambda x: 1 / abs(target(x)), *sizes)


DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)
HALF_LN2 = 0.3467
ATANH_END = 0.02944  # ((sqrt(2) - 1) / (sqrt(2) + 1))^2
FITS = [
    Fit(
        "exp_polynomial",
        "e^r = 1 + r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        (5, -HALF_LN2, HALF_LN2),
        (10, -HALF_LN2, HALF_LN2),
    ),
    Fit(
        "exp2_polynomial",
        "2^r = 1 + r P(r)",
        lambda r: (2**r - 1) / r,
        lambda r: abs(r) / 2**r,
        (6, -0.5, 0.5),
        (11, -0.5, 0.5),
    ),
    Fit(
        "sigmoid_polynomial",
        "r coth(r / 2) = 2 + r^2 P(r^2)",
        lambda z: coth_tail(z / 4) / 2,
        lambda z: z / 2,
        (2, 0, 0.1203),
        (5, 0, 0.1203),
    ),
    Fit(
        "tanh_polynomial",
        "r coth(r) = 1 + r^2 P(r^2)",
        coth_tail,
        lambda z: z,
        (2, 0, 0.0301),
        (5, 0, 0.0301),
    ),
    Fit(
        "log_polynomial",
        "2 atanh(s) = 2s + s^3 P(s^2)",
        atanh_tail,
        lambda z: z / 2,
        (3, 0, ATANH_END),
        (7, 0, ATANH_END),
    ),
    Fit(
        "precise_log_polynomial",
        "2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2)",
        lambda z: (atanh_tail(z) - mp.mpf(2) / 3) / z,
        lambda z: z**2 / 2,
        (3, 0, ATANH_END),
        (7, 0, ATANH_END),
    ),
    Fit(
        "sin_polynomial",
        "sin(r) = r + r^3 P(r^2)",
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sinc(mp.sqrt(z)),
        (4, 0, 2.49),
        (8, 0, 2.47),
    ),
    Fit(
        "asin_polynomial",
        "asin(s) = s + s^3 P(s^2)",
        lambda z: (mp.asin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z,
        (5, 0, 0.25),
        (12, 0, 0.25),
    ),
    Fit(
        "erfc_polynomial",
        "-log(erfc(a)) = a + a P(a)",
        lambda a: -mp.log(mp.erfc(a)) / a - 1,
        lambda a: a * mp.erfc(a) / mp.erf(a),
        (9, 0, 4.0),
        (23, 0, 6.0),
    ),
    Fit(
        "normal_tail_polynomial",
        "Phi(-a) = 2^(-1 - a P(a)), where Phi is the normal distribution function",
        lambda a: -mp.log(2 * mp.ncdf(-a), 2) / a,
        lambda a: a * mp.log(2) * mp.ncdf(-a) / mp.erf(a / mp.sqrt(2)) * 2,
        (9, 0, 5.65),
        (23, 0, 8.5),
    ),
    Fit(
        "cot_polynomial",
        "r cot(r) = 1 + r^2 P(r^2)",
        lambda z: (mp.sqrt(z) * mp.cot(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        (4, 0, 0.63),
        (9, 0, 0.62),
    ),
    Fit(
        "atan_polynomial",
        "atan(t) = t + t^3 P(t^2)",
        lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z,
        (8, 0, 1),
        (20, 0, 1),
    ),
    Fit(
        "scaled_erfc_polynomial",
        "e^(-a^2) / erfc(a) = sqrt(pi) a + 1 + q P(q - 1/2), with q = a / (a + 3)",
        scaled_erfc_tail,
        lambda centred: (0.25 - centred**2) / (2 + 3 * centred),
        (10, -0.5, 0.272),
        (25, -0.5, 0.402),
    ),
    relative(
        "erfinv_polynomial",
        "erfinv(x) = x P(w - 5/2), with w = -log(1 - x^2)",
        lambda centred: erfinv_ratio(centred + 2.5),
        (10, -2.5, 2.5),
        (22, -2.5, 2.5),
    ),
    relative(
        "erfinv_tail_polynomial",
        "erfinv(x) = x P(sqrt(w) - 7/2)",
        lambda centred: erfinv_ratio((centred + 3.5) ** 2),
        (10, -1.265, 0.5),
        (33, -1.265, 2.51),
    ),
    relative(
        "lgamma_polynomial",
        "lgamma(2 + t) = t (t + 1) P(t)",
        lambda t: mp.loggamma(2 + t) / (t * (t + 1)),
        (13, -1, 1),
        (28, -1, 1),
    ),
    Fit(
        "stirling_polynomial",
        "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x",
        stirling_tail,
        lambda z: 1.5 * mp.sqrt(z),
        (3, 0, 0.1112),
        (10, 0, 0.1112),
    ),
    relative(
        "digamma_polynomial",
        "digamma(2 + t) = (2 + t - root) P(t)",
        lambda t: mp.digamma(2 + t) / (2 + t - DIGAMMA_ROOT),
        (14, -1, 1),
        (30, -1, 1),
    ),
    Fit(
        "digamma_tail_polynomial",
        "digamma(x) = log(x) - 1 / (2x) - P(1 / x^2) / x^2",
        digamma_tail,
        lambda z: z,
        (3, 0, 0.1112),
        (10, 0, 0.1112),
    ),
]


def alternating_peaks(errors: list[mp.mpf], count: int) -> list[int]:
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(fit: Fit, terms: int, low: float, high: float) -> tuple[list[float], mp.mpf]:
    """Return the coefficients, lowest power first, and their largest weighted error."""
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    targets = [fit.target(x) for x in grid]
    weights = [fit.weight(x) for x in grid]
    reference = [int((k + 0.4) * GRID_POINTS / (terms + 1)) for k in range(terms + 1)]
    for _ in range(60):
        system = [
            [grid[i] ** power for power in range(terms)] + [(-1) ** k / weights[i]]
            for k, i in enumerate(reference)
        ]
        *coefficients, _ = mp.lu_solve(system, [targets[i] for i in reference])
        errors = [
            weight * (mp.fsum(c * x**power for power, c in enumerate(coefficients)) - target)
            for x, target, weight in zip(grid, targets, weights, strict=True)
        ]
        previous, reference = reference, alternating_peaks(errors, terms + 1)
        if reference == previous:
            return [float(c) for c in coefficients], max(map(abs, errors))
    raise ArithmeticError(f"{fit.name} with {terms} terms did not converge")


def float32_literal(value: float) -> str:
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return f"{rounded:.9g}f"


def branch(fit: Fit, size: tuple[int, float, float], literal: Callable[[float], str]) -> str:
    coefficients, error = remez(fit, *size)
    return (
        f"// On [{size[1]}, {size[2]}], relative error 2^{math.log2(error):.1f} before rounding.\n"
        f"return polynomial(x, {', '.join(map(literal, coefficients))});"
    )


def main() -> None:
    print("// Minimax coefficients, lowest power first. Written by tools/fit_polynomials.py.")
    print('#pragma once\n\n#include "math/floats.h"\n\nnamespace elemwise::ELEMWISE_TARGET {\n')
    for fit in FITS:
        print(f"// {fit.meaning}\ntemplate <class V>\nELEMWISE_INLINE V {fit.name}(V x) {{")
        print(f"if constexpr (kIsFloat32<V>) {{\n{branch(fit, fit.float32, float32_literal)}")
        print(f"}} else {{\n{branch(fit, fit.float64, repr)}\n}}\n}}\n")
    print("}  // namespace elemwise::ELEMWISE_TARGET")


if __name__ == "__main__":
    main()
