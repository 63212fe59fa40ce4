"""Trains a forest and two boosted models of 100 trees, and exports each to ONNX with its converter's defaults.

    python benchmarks/export_trees.py FOLDER

It needs the training packages, and so has an environment of its own. `rows.npy` gets 10,000 rows that the models have
not seen. Each model is also built with TL2cgen, as `NAME.so`, which for the forest takes gcc about ten minutes.
"""

import sys
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import tl2cgen
import treelite
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

ROWS, FEATURES = 10_000, 30


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    features, classes = make_classification(2 * ROWS, FEATURES, n_informative=15, random_state=0)
    x, y, types = features[:ROWS].astype(np.float32), classes[:ROWS], [("X", FloatTensorType([None, FEATURES]))]
    np.save(folder / "rows.npy", features[ROWS:].astype(np.float32))

    forest = RandomForestClassifier(100, random_state=0).fit(x, y)
    xgb = xgboost.XGBClassifier(n_estimators=100, n_jobs=1).fit(x, y)
    lgb = lightgbm.LGBMClassifier(n_estimators=100, n_jobs=1, verbose=-1).fit(x, y)
    models = {
        "forest": (skl2onnx.to_onnx(forest, x[:1]), treelite.sklearn.import_model(forest)),
        "xgboost": (
            onnxmltools.convert_xgboost(xgb, initial_types=types),
            treelite.frontend.from_xgboost(xgb.get_booster()),
        ),
        "lightgbm": (
            onnxmltools.convert_lightgbm(lgb, initial_types=types),
            treelite.frontend.from_lightgbm(lgb.booster_),
        ),
    }
    for name, (exported, trees) in models.items():
        onnx.save(exported, folder / f"{name}.onnx")
        tl2cgen.export_lib(trees, "gcc", folder / f"{name}.so", {"parallel_comp": 20})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
