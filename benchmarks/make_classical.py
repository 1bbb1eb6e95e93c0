"""Train and export the classical models into the corpus: python -m benchmarks.make_classical"""

from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
from onnxmltools.convert.common.data_types import FloatTensorType as LightgbmFloats
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from benchmarks.classical_data import CLASSICAL, FEATURES, make_rows


def pipeline(encoder: object, classifier: object) -> onnx.ModelProto:
    rows, scores = make_rows(2000, seed=0)
    table = np.hstack([rows["numbers"].astype(object), rows["town"]])
    columns = [("numbers", StandardScaler(), [*range(FEATURES)]), ("town", encoder, [FEATURES])]
    fitted = make_pipeline(ColumnTransformer(columns), classifier)
    fitted.fit(table, np.where(scores > 0, "yes", "no"))
    types = [("numbers", FloatTensorType([None, FEATURES])), ("town", StringTensorType([None, 1]))]
    return convert_sklearn(fitted, initial_types=types)


def boosted(bounds: list[float]) -> onnx.ModelProto:
    rows, scores = make_rows(2000, seed=0)
    fitted = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1)
    fitted.fit(rows["numbers"], np.digitize(scores, bounds))
    types = [("numbers", LightgbmFloats([None, FEATURES]))]
    return onnxmltools.convert_lightgbm(fitted, initial_types=types)


def main(paths: dict[str, Path]) -> None:
    forest = RandomForestClassifier(50, max_depth=8, random_state=0)
    models = {
        "sklearn-linear": pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression()),
        "sklearn-forest": pipeline(OrdinalEncoder(), forest),
        "lightgbm-2-classes": boosted([0]),
        "lightgbm-3-classes": boosted([-1, 1]),
    }
    for name, model in models.items():
        paths[name].parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, paths[name])


if __name__ == "__main__":
    main(CLASSICAL)
