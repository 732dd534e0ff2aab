"""Lesson 17. Fit an epidemic model to daily counts. All of it is plain SciPy, but for `rlx.grad`.

`solve_ivp` and `scipy.stats` are compiled along with the code around them, so the likelihood has a
gradient. Lesson 4 does the same with a solver of its own.
"""

import timeit

import numpy as np
from scipy import integrate, optimize, stats

import rlx

NAMES = ("infections a day", "recoveries a day", "first cases")
TRUE_PARAMETERS = np.array([0.6, 0.2, 5.0])
FIRST_GUESS = np.array([0.4, 0.1, 20.0])
PEOPLE, DAYS = 10_000, np.arange(1.0, 51.0)
#: How far, relatively, a fitted parameter may be from the true one.
ALLOWED_ERROR = 0.1


def epidemic(t, state, infection, recovery):
    susceptible, ill = state
    new_cases = infection * susceptible * ill / PEOPLE
    return [-new_cases, new_cases - recovery * ill]


def ill_each_day(infection, recovery, first_cases):
    start = [PEOPLE - first_cases, first_cases]
    solution = integrate.solve_ivp(
        epidemic, (0, DAYS[-1]), start, t_eval=DAYS, args=(infection, recovery), rtol=1e-8
    )
    return solution.y[1]


def surprise(log_parameters, counts):
    """Minus the mean log-likelihood. Working with logarithms keeps the parameters positive."""
    return -stats.poisson.logpmf(counts, ill_each_day(*np.exp(log_parameters))).mean()


def timed(function, *args):
    return 1000 * min(timeit.repeat(lambda: function(*args), number=1))


def main():
    counts = np.random.default_rng(0).poisson(ill_each_day(*TRUE_PARAMETERS))
    gradient = rlx.grad(surprise)
    fit = optimize.minimize(surprise, np.log(FIRST_GUESS), args=(counts,), jac=gradient)

    fitted = np.exp(fit.x)
    print(f"{'':18}{'guess':>8}{'fitted':>8}{'true':>8}")
    for name, *row in zip(NAMES, FIRST_GUESS, fitted, TRUE_PARAMETERS):
        print(f"{name:18}" + "".join(f"{value:8.3f}" for value in row))
    print(f"\nThe fit took {fit.njev} gradients.")
    print(f"One value, from SciPy alone: {timed(surprise, fit.x, counts):.2f} ms")
    print(f"One gradient, compiled:      {timed(gradient, fit.x, counts):.2f} ms")
    assert np.allclose(fitted, TRUE_PARAMETERS, rtol=ALLOWED_ERROR)


if __name__ == "__main__":
    main()
