from functools import cache

import pytest

from bst_jax import load_run
from tests.learning.logs import CASES, CUT, PERIOD, STARTS, twin


class Models:
    """The cases' models at three moments. Each call gives a model of its own."""

    def __init__(self, folder):
        self._folder = folder
        for name in ("_loaded", "_begun", "_ended", "replay_scores"):
            setattr(self, name, cache(getattr(self, name)))

    def loaded(self, name):
        """The model as it was loaded."""
        return twin(self._loaded(name))

    def begun(self, name):
        """The model once it has learned the first period, and so has spare rows."""
        return twin(self._begun(name)[0])

    def ended(self, name):
        """The model once it has learned after each period."""
        return twin(self._ended(name)[0])

    def live_scores(self, name):
        """The scores that it gave each period on the way."""
        return self._begun(name)[1] | self._ended(name)[1]

    def replay_scores(self, name):
        """The scores of the same rows in a replay of the whole prepared log."""
        return CASES[name].replay(self._loaded(name)._saved, self._folder / "unused")

    def _loaded(self, name):
        return load_run(CASES[name].write_run(self._folder / name))

    def _begun(self, name):
        model = self.loaded(name)
        return model, CASES[name].learn_by_period(model, [CUT], CUT + PERIOD)

    def _ended(self, name):
        model = self.begun(name)
        return model, CASES[name].learn_by_period(model, STARTS[1:])


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))
