"""What the tracer assumes of the interpreter."""

import itertools

import pytest

from rlx.trace.core import cpython


def test_a_new_result_is_told_from_a_shared_one():
    table = {"kept": [1]}
    assert cpython.call(list, table["kept"]) == ([1], True)
    assert cpython.call(table.get, "kept") == ([1], False)
    assert cpython.call(table.pop, "kept") == ([1], True)


@pytest.mark.parametrize(
    "wrap",
    [
        iter,
        reversed,
        enumerate,
        lambda items: zip("ab", items),
        lambda items: map(abs, items),
        lambda items: filter(None, items),
        lambda items: itertools.islice(enumerate(items), 1),
    ],
)
def test_an_iterator_shows_the_list_that_it_reads(wrap):
    items = [1, 2]
    assert any(source is items for source in cpython.sources_of(wrap(items)))


@pytest.mark.parametrize("read", [iter, dict.items, lambda table: enumerate(table.values())])
def test_a_reader_counts_until_only_a_list_of_things_made_has_it(read):
    table, made = {"a": 1}, []

    def is_read():
        return cpython.are_being_read([table], lambda x: any(x is y for y in made))

    assert not is_read()
    reader = read(table)
    assert is_read()
    del reader
    made.append(table.keys())
    assert not is_read()
