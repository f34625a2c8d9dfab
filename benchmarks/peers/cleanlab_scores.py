"""Print cleanlab's label quality scores as JSON, for a .npy file of vectors and a CSV with a `label` column."""

import json
import sys

import numpy as np
import pandas as pd
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

vectors, labels = np.load(sys.argv[1]), pd.factorize(pd.read_csv(sys.argv[2]).label)[0]
scores = {}
# scikit-learn's default penalty, and one that suits unit vectors better.
for inverse_regularization in (1, 10):
    model, folds = (
        LogisticRegression(C=inverse_regularization, max_iter=400),
        StratifiedKFold(5, shuffle=True, random_state=0),
    )
    probabilities = cross_val_predict(model, vectors, labels, cv=folds, method="predict_proba")
    for method in ("self_confidence", "normalized_margin"):
        name = f"cleanlab, {method}, C={inverse_regularization}"
        scores[name] = get_label_quality_scores(labels, probabilities, method=method).tolist()
print(json.dumps(scores))
