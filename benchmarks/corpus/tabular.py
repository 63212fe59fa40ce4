"""Models that scikit-learn, XGBoost and LightGBM train here, as skl2onnx and onnxmltools export them by default."""

from collections.abc import Iterator

import numpy as np
import onnxmltools
import skl2onnx
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import datasets
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.utils import Bunch
from xgboost import XGBClassifier, XGBRegressor

from benchmarks.corpus.entry import Entry

Table = tuple[np.ndarray, np.ndarray]


def shuffled(data: Bunch, *, has_names: bool = False) -> Table:
    """Returns the rows and their targets. With `has_names`, a target is the name of its class."""
    order = np.random.default_rng(0).permutation(len(data.data))
    targets = data.target_names[data.target] if has_names else data.target
    return data.data[order].astype(np.float32), targets[order]


def with_gaps(table: Table) -> Table:
    rows, targets = table
    return np.where(np.random.default_rng(1).random(rows.shape) < 0.1, np.float32("nan"), rows), targets


def trained(estimator: BaseEstimator, table: Table) -> Entry:
    rows, _ = table
    estimator.fit(*table)
    types = [("input", FloatTensorType([None, rows.shape[1]]))]
    if isinstance(estimator, XGBClassifier | XGBRegressor):
        model = onnxmltools.convert_xgboost(estimator, initial_types=types)
    elif isinstance(estimator, LGBMClassifier | LGBMRegressor):
        model = onnxmltools.convert_lightgbm(estimator, initial_types=types)
    else:
        model = skl2onnx.to_onnx(estimator, rows[:1])
    name = model.graph.input[0].name
    return Entry(model.SerializeToString(), [{name: rows[:count]} for count in (1, 11, 58, len(rows))])


def entries() -> Iterator[tuple[str, Entry]]:
    iris, wine = shuffled(datasets.load_iris(), has_names=True), shuffled(datasets.load_wine())
    cancer, digits = shuffled(datasets.load_breast_cancer(), has_names=True), shuffled(datasets.load_digits())
    diabetes = shuffled(datasets.load_diabetes(scaled=False))

    yield "sklearn_forest", trained(RandomForestClassifier(random_state=0), iris)
    yield "sklearn_boosting", trained(GradientBoostingRegressor(random_state=0), diabetes)
    yield "sklearn_logistic", trained(make_pipeline(StandardScaler(), LogisticRegression()), wine)
    yield "sklearn_svc", trained(make_pipeline(StandardScaler(), SVC()), cancer)
    yield "sklearn_neighbours", trained(make_pipeline(StandardScaler(), KNeighborsClassifier()), wine)
    perceptron = MLPClassifier([32], learning_rate_init=0.03, random_state=0)
    yield "sklearn_perceptron", trained(make_pipeline(Normalizer(), perceptron), digits)

    # The second column of this table is the patient's sex, as 1 or 2.
    rows, targets = with_gaps(diabetes)
    rows[:, 1] = diabetes[0][:, 1]
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((OneHotEncoder(), [1]), (numbers, [0, *range(2, 10)]))
    yield "sklearn_columns", trained(make_pipeline(columns, Ridge()), (rows, targets))

    yield "xgboost_classifier", trained(XGBClassifier(n_jobs=1), with_gaps(wine))
    yield "xgboost_regressor", trained(XGBRegressor(n_jobs=1), diabetes)
    yield "lightgbm_classifier", trained(LGBMClassifier(n_jobs=1, verbose=-1), with_gaps(cancer))
    yield "lightgbm_regressor", trained(LGBMRegressor(n_jobs=1, verbose=-1), diabetes)
