"""The emulator runs a kernel's programs in turn, so a race between them needs its own check."""

import numpy as np

from rlx.runtime.gpu import interpreter


def check_parallel_loops(monkeypatch):
    """From now on, an element that one program of a loop stores may be used by no other."""
    original = interpreter._memory_patches

    def patches(kernel, regions):
        users, writers = {}, set()

        def noting(access, *, stores, mask_at):
            def noted(*args, **kwargs):
                pointers, mask = args[stores is None], args[mask_at]
                places = pointers.data if mask is None else pointers.data[_spread(mask, pointers)]
                places, program = np.ravel(places).tolist(), interpreter._builder.grid_idx[0]
                writers.update(places if stores else ())
                for place in places:
                    users.setdefault(place, set()).add(program)
                    assert place not in writers or len(users[place]) == 1, kernel.source
                return access(*args, **kwargs)

            return noted

        kinds = {
            "create_masked_load": dict(stores=False, mask_at=1),
            "create_masked_store": dict(stores=True, mask_at=2),
            "create_atomic_rmw": dict(stores=None, mask_at=3),
        }
        for owner, name, access in original(kernel, regions):
            is_watched = kernel.name == "loop" and name in kinds
            yield owner, name, noting(access, **kinds[name]) if is_watched else access

    monkeypatch.setattr(interpreter, "_memory_patches", patches)


def _spread(mask, pointers):
    return np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)
