"""The risk of a portfolio, from the covariance of its assets' returns. This is plain NumPy.

caldgemm run --stats -- python examples/covariance.py 14000
"""

import argparse

import numpy as np
from sample_data import uniform

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("assets", type=int)
assets = parser.parse_args().assets

returns = uniform(3 * assets // 2, assets)
covariance = np.cov(returns, rowvar=False)

weights = np.full(assets, 1 / assets)
print("variance of the equal-weight portfolio:", weights @ covariance @ weights)
print("mean variance of one asset:", covariance.trace() / assets)
