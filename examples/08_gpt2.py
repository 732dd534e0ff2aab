"""Lesson 8. Compile a model that you already have: GPT-2, with its cache and its token loop.

python examples/08_gpt2.py --prompt "Once upon a time" --tokens 40
"""

import numpy as np
from gpt2_model import from_command_line, generate, timed

import rlx

weights, prompt, count, decode = from_command_line(__doc__.splitlines()[0])

# This compiles `generate` and all that it calls. `count` sets shapes, so it is compiled in.
compiled = rlx.jit(generate, static="count")

# NumPy arguments are copied to the device on every call. These are copied once.
resident = rlx.device_put(weights)

_, first_call = timed(compiled, resident, prompt, count)
tokens, fast = timed(compiled, resident, prompt, count, repeats=3)
expected, slow = timed(generate, weights, prompt, count, repeats=3)

matching = np.count_nonzero(tokens == expected)
print(decode([*prompt.tolist(), *tokens.tolist()]), end="\n\n")
print(f"Agreement: {matching} of {count} greedy tokens are the same as NumPy's")
print(f"NumPy:     {1000 * slow:.1f} ms")
print(f"rlx:       {1000 * fast:.1f} ms, after a first call of {first_call:.1f} s")
print(f"Speed-up:  {slow / fast:.2f}x")
assert matching == count
