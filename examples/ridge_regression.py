"""Ridge regression with many features. This is plain scikit-learn.

caldgemm run --stats -- python examples/ridge_regression.py 10000
"""

import argparse

import numpy as np
from sample_data import uniform
from sklearn.linear_model import Ridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("features", type=int)
features = parser.parse_args().features

samples = uniform(2 * features, features)
generator = np.random.default_rng(1)
true_weights = generator.standard_normal(features)
targets = samples @ true_weights + generator.standard_normal(len(samples))

model = Ridge(alpha=1.0).fit(samples, targets)

print("root-mean-square error of the weights:", np.sqrt(np.mean((model.coef_ - true_weights) ** 2)))
print("norm of the weights:", np.linalg.norm(model.coef_))
