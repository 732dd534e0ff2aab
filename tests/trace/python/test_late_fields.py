"""Dicts with named fields that gain more of them, before or after they are put in a list."""

import numpy as np
import pytest
from oracle import agree, rand

import rlx


def bars(x):
    done, bar = [], None
    for price in x.cumsum():
        if bar is None:
            bar = {"high": price, "low": price, "ticks": 0}
        bar["high"], bar["low"] = max(bar["high"], price), min(bar["low"], price)
        bar["ticks"] += 1
        if bar["high"] - bar["low"] > 3:
            bar["close"] = price
            done.append(bar)
            bar = None
    return done


def closed_afterwards(x):
    runs = []
    for i, v in enumerate(x):
        if v > 1:
            if runs:
                runs[-1]["end"] = i
            runs.append(dict(start=i))
    return runs


def spells(x, look):
    done, spell, seen = [], {"start": 0, "state": "first"}, 0.0
    for i, v in enumerate(x):
        if v > 1:
            spell["peak"] = v
        if v < -1:
            spell.update(dip=i)
        if abs(v) < 0.15:
            seen += look(spell)
            done.append(spell)
            spell = {"start": i, "state": "later"}
    return done, spell, seen


@pytest.mark.parametrize("function", [bars, closed_afterwards])
def test_a_record_gains_a_field(function, device):
    compiled = agree(function, *[(rand(n, seed=n),) for n in (90, 100, 110)], device=device)
    assert compiled.compilations <= 3


@pytest.mark.parametrize(
    "look",
    [
        len,
        lambda x: "peak" in x,
        lambda x: x.get("peak", -3.0),
        lambda x: x.setdefault("dip", 7),
        lambda x: list(x)[-1] == "peak",
        lambda x: sum(value for key, value in x.items() if key != "state"),
    ],
)
def test_late_fields_are_there_only_once_set_and_in_that_order(look):
    x = rand(300)
    expected, found = spells(x, look), rlx.jit(spells)(x, look)
    assert repr(found[:2]) == repr(expected[:2])
    assert found[2] == pytest.approx(expected[2])


def test_a_field_that_is_not_set_yet_raises():
    with pytest.raises(KeyError, match="peak"):
        rlx.jit(spells)(rand(300), lambda x: x["peak"])


@pytest.mark.parametrize("look", [lambda x: x.pop("peak", 0), lambda x: (lambda **y: len(y))(**x)])
def test_losing_or_spreading_them_is_refused(look):
    with pytest.raises(rlx.TraceError, match="`dict`"):
        rlx.jit(spells)(rand(300), look)


def test_more_records_than_the_first_room_holds():
    agree(bars, (np.sin(np.arange(30_000.0)) * 4,), device="cpu")
