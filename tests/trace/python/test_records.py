"""Objects, and dicts with named fields, that change in containers or refer to each other."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
from oracle import agree, agree_on_sharing, sharing

import rlx


def digits(seed):
    return (np.random.default_rng(seed).integers(0, 10, 20),)


class Node:
    def __init__(self, key, parent=None):
        self.key, self.parent, self.children = key, parent, {}


@dataclasses.dataclass
class Spark:
    place: np.ndarray
    life: int = 3


def totals_by_key(x):
    found = collections.defaultdict(lambda: {"count": 0, "values": []})
    for value in x:
        found[value % 3]["count"] += 1
        found[value % 3]["values"].append(value)
    return found, found[x[0] % 3]


def sparks(x):
    alive = []
    for value in x:
        if value > 3:
            alive.append(Spark(np.ones(2) * value, value))
        for spark in alive:
            spark.place += 0.5
            spark.life -= 1
    return alive, alive[0], copy.copy(alive[0])


def picked_and_changed(x):
    a, b = Spark(np.zeros(2)), Spark(np.ones(2))
    picked = a if x[0] > 4 else b
    picked.life += 1
    return a, b, picked, picked is a


def changes_what_was_sorted(x):
    records = [{"key": x[0]}, {"key": x[1]}]
    sorted(records, key=lambda record: record["key"])[0]["key"] = 9
    return records


def trie(x):
    root = Node(x[0])
    for start in range(17):
        node = root
        for key in x[start : start + 1 + x[start] % 3]:
            if key not in node.children:
                node.children[key] = Node(key, node)
            node = node.children[key]
    path = []
    while node is not root:
        path.append(node.key)
        node = node.parent
    return root, path


@pytest.mark.parametrize(
    "function", [totals_by_key, sparks, picked_and_changed, changes_what_was_sorted]
)
def test_programs(function):
    agree_on_sharing(function, digits(0), digits(1))


def test_objects_that_lead_back_to_themselves():
    def spelled(node):
        assert all(child.parent is node for child in node.children.values())
        return node.key, list(map(spelled, node.children.values()))

    (root, path), want = rlx.jit(trie, device="reference")(*digits(0)), trie(*digits(0))
    assert (spelled(root), path, sharing(root)) == (spelled(want[0]), want[1], sharing(want[0]))


def test_a_pool_outgrows_its_room():
    def f(x):
        found = {}
        for value in x:
            found.setdefault(value, Spark(np.zeros(1))).life += 1
        return sum(spark.life for spark in found.values())

    assert agree(f, (np.arange(1500) % 700,), device="cpu").compilations == 2


def gains_a_field(x):
    sparks(x)[1].colour = 1


def shows_its_fields(x):
    return len(vars(sparks(x)[1]))


def is_a_key(x):
    nodes = [Node(1), Node(2)]
    return (nodes[0] if x[0] > 4 else nodes[1]) in {nodes[0]}


@pytest.mark.parametrize(
    ("function", "words"),
    [(gains_a_field, "field 'colour'"), (shows_its_fields, "one by one"), (is_a_key, "is a key")],
)
def test_refusals(function, words):
    with pytest.raises(rlx.Error, match=words):
        rlx.jit(function, device="reference")(digits(0)[0][:6])
