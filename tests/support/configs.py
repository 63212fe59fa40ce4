"""Sees, or decides, which configs a compile chooses."""

import random
from contextlib import contextmanager
from unittest.mock import patch

from compiler.schedule import choice


@contextmanager
def chosen_at_random(seed):
    """Each kernel gets any one of its candidates, and every schedule is equally likely. Gives the picks."""
    chance, picked = random.Random(seed), []

    def choose(offered):
        offered = list(offered)
        rank = chance.choice(sorted({each.rank for each in offered}))
        picked.append(chance.choice([each.config for each in offered if each.rank == rank]))
        return picked[-1]

    with patch.object(choice, "choose", choose):
        yield picked
