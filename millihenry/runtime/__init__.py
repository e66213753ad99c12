"""Runs an artifact: loads its kernels and launches them, on a GPU or through Triton's interpreter."""

import torch

from millihenry.runtime import versions

versions.check("torch", torch.__version__)  # before any private name can fail to import
