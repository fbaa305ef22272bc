"""`ai.onnx.ml`, as scikit-learn, XGBoost and LightGBM export it."""

from qonnx_tools.frontends.classical.rewriting import without_classical_operators

__all__ = ["without_classical_operators"]
