"""A dense system of linear equations. This is plain NumPy.

caldgemm run --stats -- python examples/linear_system.py 12000
"""

import argparse

import numpy as np
from sample_data import uniform

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("unknowns", type=int)
unknowns = parser.parse_args().unknowns

a, b = uniform(unknowns, unknowns), np.ones(unknowns)
x = np.linalg.solve(a, b)

print("norm of the solution:", np.linalg.norm(x))
print("norm of a @ x, over that of b:", np.linalg.norm(a @ x) / np.linalg.norm(b))
