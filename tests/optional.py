"""SciPy, imported only by the tests that use it, so that a bare GPU machine can run the rest."""

import pytest


class _OnFirstUse:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # asked during collection
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


stats = _OnFirstUse("scipy.stats")
ndimage = _OnFirstUse("scipy.ndimage")
