"""What a host call may do, which decides how much care it takes."""

from __future__ import annotations

from typing import NamedTuple


class Nature(NamedTuple):
    #: Whether calling it again is the same as remembering its answer.
    is_repeatable: bool = False
    #: Whether it can be tried on samples while tracing.
    is_harmless: bool = False
    #: Whether it may write the arrays that it is given, and change anything else.
    writes: bool = False
    changes: bool = False
    #: Whether it may draw from a generator that compiled code draws from too.
    may_draw: bool = False
    #: Whether it is a method of such a generator, which can be rewound.
    is_draw: bool = False


#: It only tells of what it is given, and returns None, as `print` does.
REPORTS = Nature()
#: It reads a file, the clock or an object.
READS = Nature(is_harmless=True, writes=True)
#: It is a function of its arguments.
COMPUTES = Nature(is_repeatable=True, is_harmless=True, writes=True, may_draw=True)
DRAWS = Nature(is_harmless=True, writes=True, is_draw=True)
#: It computes with random numbers.
SAMPLES = Nature(is_harmless=True, writes=True, changes=True, may_draw=True)
ANYTHING = Nature(writes=True, changes=True, may_draw=True)
