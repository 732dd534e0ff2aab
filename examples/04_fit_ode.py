"""Lesson 4. Fit a predator-prey model to noisy counts, by gradients through an ODE solver.

The solver is a plain `while` that rejects steps, so nobody knows beforehand how many it takes.
"""

import time

import numpy as np
import scipy.integrate
import scipy.optimize

import rlx

NAMES = ("prey births", "predation", "predator deaths", "predator births")
TRUE_RATES = np.array([1.5, 1.0, 3.0, 1.0])
FIRST_GUESS = np.array([1.0, 1.5, 2.0, 0.7])
POPULATIONS = np.array([2.0, 1.0])
TIMES = np.linspace(0.2, 6.0, 30)
#: The relative error of each count.
NOISE = 0.02
#: The error that the solver allows in one step.
TOLERANCE = 1e-6
#: How far, relatively, a fitted rate may be from the true one.
ALLOWED_ERROR = 0.05


def lotka_volterra(y, rates):
    prey, predators = y
    return y * np.array([rates[0] - rates[1] * predators, rates[3] * prey - rates[2]])


def runge_kutta_step(y, h, rates):
    """Bogacki and Shampine's step of third order, and how far it is from their second-order one."""
    k1 = lotka_volterra(y, rates)
    k2 = lotka_volterra(y + h / 2 * k1, rates)
    k3 = lotka_volterra(y + 3 * h / 4 * k2, rates)
    new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
    k4 = lotka_volterra(new, rates)
    return new, h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72


def solve(rates):
    """The populations at `TIMES`, and how many steps were accepted and rejected."""
    path = np.zeros((len(TIMES), 2))
    y, t, h = POPULATIONS, 0.0, 1.0
    reached = accepted = rejected = 0
    while reached < len(TIMES):
        remaining = TIMES[reached] - t
        step = min(h, remaining)
        new, difference = runge_kutta_step(y, step, rates)
        # The answer hardly depends on the sizes of the steps, so no derivative is taken of them.
        error = rlx.stop_gradient(np.max(np.abs(difference / y)) / TOLERANCE)
        if not np.isfinite(error):
            raise FloatingPointError(f"The solution blows up at t = {t}.")
        h = step * np.clip(0.9 * (error + 1e-12) ** (-1 / 3), 0.2, 5.0)
        if error > 1:
            rejected += 1
            continue
        y, t = new, t + step
        accepted += 1
        if step == remaining:
            path[reached] = y
            reached += 1
    return path, accepted, rejected


def loss(log_rates, counts):
    """Working with logarithms keeps the rates positive, and makes the errors relative."""
    path, _, _ = solve(np.exp(log_rates))
    return np.mean(np.log(path / counts) ** 2)


def noisy_counts():
    """What an observer sees, made with SciPy's solver rather than the one above."""
    exact = scipy.integrate.odeint(
        lambda y, t: lotka_volterra(y, TRUE_RATES), POPULATIONS, [0, *TIMES]
    )
    return exact[1:] * np.random.default_rng(0).lognormal(0, NOISE, (len(TIMES), 2))


def main():
    # It takes and returns NumPy values, so SciPy's optimiser can call it like any other function.
    objective = rlx.value_and_grad(loss)
    x0, counts = np.log(FIRST_GUESS), noisy_counts()
    start = time.perf_counter()
    first_loss, _ = objective(x0, counts)
    first_call = time.perf_counter() - start
    fit = scipy.optimize.minimize(objective, x0, args=(counts,), jac=True)
    seconds = time.perf_counter() - start - first_call

    rates = np.exp(fit.x)
    print(f"{'':16}{'guess':>8}{'fitted':>8}{'true':>8}")
    for name, *row in zip(NAMES, FIRST_GUESS, rates, TRUE_RATES):
        print(f"{name:16}" + "".join(f"{rate:8.3f}" for rate in row))
    _, accepted, rejected = solve(rates)
    print(f"\nLoss:   {first_loss:.5f} to {fit.fun:.5f}; the noise alone gives about {NOISE**2}")
    print(f"Solver: {accepted} steps accepted and {rejected} rejected, at the fitted rates")
    print(
        f"Time:   {seconds:.2f} s for {fit.nfev} gradients; the first call took {first_call:.1f} s"
    )
    assert np.allclose(rates, TRUE_RATES, rtol=ALLOWED_ERROR)


if __name__ == "__main__":
    main()
