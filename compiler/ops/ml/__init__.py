"""The operators of the domain `ai.onnx.ml`, which scikit-learn, XGBoost and LightGBM are exported to.

Converters are tested against onnxruntime, so it is followed where ONNX is silent, and even where the two differ.
"""

from compiler.ops.ml import categories, features, linear, svm, trees  # noqa: F401  They register operators.
