"""The program of peer_jax.py, with Shoal's Python module behind its imports."""

import runpy
import sys

import shoal

if __name__ == "__main__":
    sys.modules.update({"jax": shoal, "jax.numpy": shoal.numpy, "optax": shoal.optim})
    runpy.run_module("peer_jax", run_name="__main__")
