"""Checkpoints that commit 744598d wrote, and a pickle of commit 1217bb3."""

import base64
import pathlib
import pickle
import zipfile
import zlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import flaxlap
from flaxlap.kfac import migrate, scale_by_kfac
from tests.kfac import stored_runs
from tests.kfac.fisher import flat
from tests.kfac.stored_runs import X


@pytest.fixture(scope="module")
def restore(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(pathlib.Path(__file__).with_name("stored_runs.zip")) as archive:
        archive.extractall(folder)
    with ocp.StandardCheckpointer() as checkpointer:
        yield lambda name, *like: checkpointer.restore(folder / name, *like)


def test_stock_layers_resume_as_that_commit_went_on(restore):
    run = stored_runs.start(stored_runs.stock_layers)
    nnx.update(run, restore("stock_layers_3", nnx.state(run)))
    migrated = migrate(restore("stock_layers_3")["optimizer"], run["model"], X)
    np.testing.assert_array_equal(flat(migrated), flat(nnx.state(run["optimizer"])))
    stored_runs.step(run)
    stored_runs.step(run)
    unique = nnx.Not(lambda path, _: "eigenvectors" in path[-1])
    expected = nnx.filter_state(restore("stock_layers_5", nnx.state(run)), unique)
    np.testing.assert_allclose(flat(nnx.state(run, unique)), flat(expected), rtol=1e-8, atol=1e-10)


def test_changed_blocks_are_migrated(restore):
    run, saved = stored_runs.start(stored_runs.own_layers), restore("own_layers_3")
    state = migrate(saved["optimizer"], run["model"], X)
    assert jax.tree.structure(state) == jax.tree.structure(nnx.to_pure_dict(nnx.state(run["optimizer"])))
    for name in ("step", "skipped", "weight", "velocity"):
        np.testing.assert_array_equal(flat(state[name]), flat(saved["optimizer"][name]))

    old, new = saved["optimizer"]["curvature"], state["curvature"]
    diagonal = np.vstack([old[name]["diagonal"]["value"] for name in "wb"])
    product = np.outer(np.diag(new["w"]["inputs"]) / new["w"]["rows"], np.diag(new["w"]["outputs"]))
    for axis in range(2):
        np.testing.assert_allclose(product.sum(axis), diagonal.sum(axis))
    np.testing.assert_array_equal(
        new["layer"]["kernel"]["inputs"][:3, :3], old["layer"]["kernel"]["inputs"]["value"]
    )
    assert np.all(new["single"]["embedding"]["diagonal"] > 0)

    is_variable = lambda x: x.keys() == {"value"}
    nnx.update(run["model"], jax.tree.map(lambda x: x["value"], saved["model"], is_leaf=is_variable))
    nnx.update(run["optimizer"], state)
    before = stored_runs.loss(run["model"])
    for _ in range(6):
        stored_runs.step(run)
    assert run["optimizer"].step[...] == 9 and stored_runs.loss(run["model"]) < before


def test_bias_that_has_left_its_block():
    params = {"b": np.ones(3), "w": np.ones((2, 3))}
    transformation = scale_by_kfac(params, X, fn=lambda p, x: 2 * (x @ p["w"] + p["b"]), damping=0.1)
    _, old = transformation.update(params, transformation.init(params), params, batch=X)
    new = migrate(old, params, X, fn=lambda p, x: 2 * (x @ p["w"]) + 2 * p["b"])["curvature"]
    np.testing.assert_allclose(new["b"]["diagonal"], np.full(3, 4 * X.shape[1]))
    assert new["w"]["inputs"].shape == (2, 2)


def test_state_that_does_not_fit_is_refused(restore):
    model, saved = stored_runs.own_layers(), restore("own_layers_3")
    with pytest.raises(flaxlap.Error, match="nothing that fits step"):
        migrate(saved, model, X)
    with pytest.raises(flaxlap.Error, match="nothing that fits"):
        migrate(restore("stock_layers_3")["optimizer"], model, X)
    params, is_variable = nnx.state(model), lambda x: "value" in x
    old = jax.tree.map(lambda x: x["value"], saved["optimizer"], is_leaf=is_variable)
    with pytest.raises(flaxlap.Error, match=r"flaxlap\.kfac\.migrate"):
        scale_by_kfac(model, X, damping=0.1).update(params, old, params, batch=X)


# The settings inside a pickled `Optimizer`, written by commit 1217bb3. They name classes of the package.
PICKLED_SETTINGS = """
eNp9ks1qFEEQx2c3u9nsYaMg+wKRaIKwJ4+i4GUhI4PEB2h6ZnqcZqY/6I+wKwjJIYkLnZOVu48g
hLyCb6N486jV4xo/wNShu6um+lf1n+rjweVVP+ksPKhaumipnhFripnSjgv+hhk7ayr6hw9hTF4x
57h8beE97J/AW9gL29qwQsmSO65kTHp0K+3f7O2XfwduuJstXSrvINy/lVdxW0fO5ouf6Tf3+5WE
LAw1dbWFMMg5tXCKeQ0zkrV4PEPH1lQzC2nvFNJ+2jvrgqVbxmAYSi/0EvcugGRkPobVu3M4hL10
I/SeQJZlB9/RuiVNHOT1DiKGDZdlJJRMWgb1Q4yNG4MCiyY2u/s/Sag5bnmriibefx4PvzUNIhdx
9TTthWHX/LrvMOKS0EXUkqDKLfwVaxel1ffSxOcYHhlGrZIW9n0eRiUVGmcJ86cfP337cP35IkwK
b46o84YRJijMn32pOgtTLo+wMUa8LqljRDPDVYnwMOGo0XG3JFxyB6twF6filGEl+cVfhTFdcEsk
FQwyrDxpGTUSPxGDMCzzdf0Q70hlBMHnYJ2hXDoc4JZQAgt4AfNkbT6f/QBROBh0
"""


def test_the_settings_of_a_pickled_optimizer_load():
    model, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), np.eye(3, 2, dtype=np.float32)
    optimizer = flaxlap.kfac.Optimizer(model, x, learning_rate=1.0, damping=1e-6)
    assert pickle.loads(zlib.decompress(base64.b64decode(PICKLED_SETTINGS))) == optimizer._settings
