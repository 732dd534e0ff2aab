import numpy as np
import pytest
from oracle import agree, rand
from scipy import integrate
from scipy.integrate import solve_ivp

import rlx
from tests.trace.scipy.slopes import check_slopes

TIMES, START, RATES = np.linspace(0, 3, 6), np.array([1.0, 0.5]), np.array([1.5, 0.8])


@pytest.mark.parametrize("count", [1, 2, 5, 6])
def test_rules_for_samples(count):
    def program(y, x):
        rules = integrate.trapezoid, integrate.simpson, integrate.cumulative_trapezoid
        found = [(rule(y, x), rule(y.T, dx=0.3, axis=0), rule(y, y**2)) for rule in rules]
        return found, integrate.cumulative_trapezoid(y[0], initial=0)

    x = np.sort(rand(count))
    agree(program, (rand(2, count), x), (rand(2, count), x.round()), (rand(2, count), rand(9)))


def predators(t, y, a, b):
    prey, hunters = y
    return [a * prey - prey * hunters, prey * hunters - b * hunters + 0.1 * np.sin(t)]


def test_solve_ivp_takes_scipys_own_steps():
    def program(span, y0, rates):
        return solve_ivp(predators, span, y0, args=tuple(rates), atol=[1e-6, 1e-8])

    spans = np.array([[0, 5], [2, -1], [1, 1.0]])
    agree(program, *((span, START, RATES) for span in spans), (spans[0], START * np.nan, RATES))


def test_more_steps_than_there_was_room_for():
    agree(lambda y0: solve_ivp(lambda t, y: 1, (0, 1), y0, max_step=1 / 20).t, (np.zeros(1 << 15),))


def test_solve_ivp_at_given_times():
    def program(times, rate):
        found = solve_ivp(
            lambda t, y: rate * y, (0, 4), [1j], t_eval=times, max_step=0.7, first_step=0.1
        )
        return found.t, found.y, found.nfev, found["success"]

    agree(program, *((times, -2 + 1j) for times in (TIMES, TIMES + 1, TIMES + 2, TIMES[::-1])))


def test_a_failure_gives_what_was_reached():
    def program(y0):
        found = solve_ivp(lambda t, y: y * y, (0, 3), y0, t_eval=TIMES)
        return found.t, found.y, found.status, found.success, found.message

    agree(program, (np.array([0.1]),), (np.array([0.5]),), (np.array([0.2]),))


def test_the_functions_writes_happen_once_for_each_evaluation():
    def program(y0, calls):
        def decay(t, y):
            calls[0] += 1
            return -y

        return solve_ivp(decay, (0, 2), y0, t_eval=[2]).y

    agree(program, (START, np.zeros(1)))


def test_derivatives_in_the_start_the_parameters_and_the_times():
    def solve(y0, rates, times):
        options = {"t_eval": times[:2], "rtol": 1e-8, "atol": 1e-10}
        return solve_ivp(lambda t, y: rates * y * y, (times[0] - 0.1, times[2]), y0, **options).y

    check_slopes(solve, [1.0], -0.8, [0.1, 0.4, 0.5], tolerance=1e-4, step=1e-2)


def test_the_first_time_has_a_derivative():
    def solve(times):
        return solve_ivp(lambda t, y: -y, (0, 1), [2.0], t_eval=times).y.sum()

    slopes = rlx.jit(rlx.grad(solve), device="reference")(np.array([0, 0.5]))
    np.testing.assert_allclose(slopes, [-2, -2 * np.exp(-0.5)], 1e-2)


def last(rate):
    return solve_ivp(lambda t, y: -rate * y, (0, 1), [2.0], t_eval=[1]).y[0, -1]


def test_a_batch_of_gradients():
    slopes = rlx.jit(rlx.vmap(rlx.grad(last)), device="reference")(RATES)
    np.testing.assert_allclose(slopes, -2 * np.exp(-RATES), 1e-2)


def test_a_saved_solver(reference_by_default):
    rlx.save(last, "solver.rlx", RATES[0])
    np.testing.assert_allclose(rlx.load("solver.rlx")(RATES[1]), last(RATES[1]))


def test_on_each_device(device):
    agree(last, (RATES[0],), device=device)
