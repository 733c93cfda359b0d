import base64
import os
import pathlib
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
from flax import nnx

import flaxlap
from tests.oracle import assert_close

# Written by commit 744598d: a dict of a Jet, a LowRank, a custom_laplacian, and an intercepted
# Sequential(Linear, Merge) whose kernel is [[1], [2]].
RELEASED = """
eNqNVd1uG0UUjmO7TpofogiKBDe5DFyYFqhUVaBEjUShTk2UIrgcza5nfSaZnd3MztQxoiIVSuKFkRB4eA1ueQeepm8AZ2Ztx2mrqmvZOz/n
nPm+c745Pmv8xVsL4Xnmtm39iGlnNxNBTwXN20QrKoskU6mz9Ue4NXYPd15U5g93F6aDpWpw6Z472xow3gddOLsxizJbau1ng0MqjzGOvSVN
mg/bJM4Ua6dGaE6VokNnV4licSYLrUzsT7TNYInesleZjF1n4dzt1SJ36Q7ddqfWWezULhys22ZPD3PmnRaTe64cVft1W/vCdbvdR//hE346
C9pF5d5GBfzFzvTtcPnc01hKjIw1z6Sz7814xKbQWUqUEczzm0xxS9CYU4nHfvTc+TTeJCTNemhGCIaKDEd2El2WCJE0Dat1GhWeKzkxVFxf
bBHSy2I///iQaaPklga2hVuZMJptPaXCsK0sqVZV36RM6razK4QMFM1z1kNX2K6CYSbqJJEO7thmAO66JrJNRMfEpERtKU/bwETOFB5+8wk7
MRiQU3HFZ53kQ60YYpToiFYrwRFzzWXf2Xe+pgXQSLDHeLxfmTgi33Sycj1KoalmbmRvCDr0p47gfmmKCB5U0guIKlvBIzztIIyfBK8Qu+vj
rXp5xmwSbY5MWA5kvvOjOb9nLrJrhEvu+fEfPbLSLhNekAIznbvSXLgI9uCubezzQl9loHbb2Q+mQqhQtwsTxYIWRcjBDRKJibKvOEjZFlwy
qnB/vxqMX43DpWYqZrnOlFdEStUx1jCmwlfgAhWMAOA+fBmgwK6fPcDcHTMlsYgj24g4xRzaFS5JwigqBktU2tXM6Pn5kikYCabl9J6UdiWn
iqZkOl3O8e7xwuse93qZJn0mmUItlHYtV1maaTYzvoXGCVMKwTLBvApJtYPVxCxPWJKcanBVeeGrSe3gG9ivygHflnBQpb1v351l7ilV3Csq
1L954EHOXy9FByTcA2fXj9CFFCpuT/rH5nz/INOOsQ1rsOHbBmxehpZRw+H72CY+v2oT8OHrmkTDtwZsDKjn5QGjxxOSqI5Dd8UDCSNmkjJN
e1TTgLMJHMFhpuqYKHytM9pniuBdUT0vmpExEUi7MWPg2ePXgRw7OO4CdBYhgWFFG36Cn19hUTW+83IPe/CZb2O7ASn8+jI++N2H+KOEP0sY
h4N5pwbCLvvDpw02ERnVn32K6YK0C3kXsutiDpUvHGRocDSCE/gBdb9PIzbrFbah2Sn+hSxV2v7ktisibDi1O3gZp7KX2FSbj5nqzy7l6+St
mSzwQsxaw5u188+bshTK7T86pKrx2y9nO2+bJgTfIoLJPooYq/EyTvi3hO9H8PfbwfThTPt/04H4jg==
"""

LOAD_FIRST = """
import pickle, sys
stored = pickle.load(sys.stdin.buffer)
import flaxlap, numpy as np
assert type(stored["jet"]) is flaxlap.Jet and stored["jet"] == (1, 2, 3)
assert type(stored["weights"]) is flaxlap.LowRank and stored["weights"].factor.tolist() == [[1], [1]]
assert type(stored["function"]) is flaxlap.custom_laplacian and stored["function"](-2) == 2
linear, merge = stored["model"].layers
assert type(merge) is flaxlap.nn.Merge and linear.kernel[...].tolist() == [[1], [2]]
assert "Linear rule" in str(flaxlap.explain(lambda x: linear(x), np.ones(2)))
"""


def test_released_pickles_load_before_flaxlap_is_imported():
    paths = [pathlib.Path(flaxlap.__file__).parent.parent, *sys.path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    stored = zlib.decompress(base64.b64decode(RELEASED))
    done = subprocess.run([sys.executable, "-c", LOAD_FIRST], input=stored, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def intercepted():
    return flaxlap.intercept(flaxlap.nn.PairBiasAttention(1, 2, 1, rngs=nnx.Rngs(0)))


def test_new_pickles_name_stable_paths():
    model, function = intercepted(), flaxlap.custom_laplacian(abs)
    stored = [flaxlap.Jet(1, 2, 3), flaxlap.LowRank(1), function, model, nnx.split(model)]
    assert b"flaxlap._src" not in pickle.dumps(stored)


@pytest.mark.parametrize("split", [False, True])
def test_intercepted_model_pickles(split):
    model, args = intercepted(), (np.eye(2), np.ones((2, 2, 1)))
    loaded = pickle.loads(pickle.dumps(nnx.split(model) if split else model))
    loaded = nnx.merge(*loaded) if split else loaded
    assert type(loaded.query) is type(model.query)
    assert_close(loaded(*args), model(*args), 0)


# The operator 0.5 * d0**2 + 1j * d1 and a result of the folx stand-in, written by commit 1217bb3.
OPERATOR_AND_RESULT = """
eJxrYJm6ggECegTSchIrchIL9OILMpOzc1KLp/Rw+BekFiWW5BdNmTzFm6l2ioY3gzdD25TOtik9
nGlFicklmfl5IGVuUDZIGaM3U9uUICDdOqWjbUoGB1CAESRQCiJ6hGGWJOfnFiSW6KXl51RM6WGP
D0otLs0pAevPEOzhjPdKTM5PykwEm8jUOqVxijdzO5Bsm6IHAOfDRAY=
"""


def test_a_released_operator_and_folx_result_load():
    operator, result = pickle.loads(zlib.decompress(base64.b64decode(OPERATOR_AND_RESULT)))
    x, y = flaxlap.partials(2)
    assert operator == 0.5 * x**2 + 1j * y and hash(operator) == hash(0.5 * x**2 + 1j * y)
    assert flaxlap.derivatives(lambda z: z @ z, operator)(np.ones(2)) == 1 + 2j
    assert (result.x, result.dense_jacobian, result.laplacian) == (1, 2, 3)
