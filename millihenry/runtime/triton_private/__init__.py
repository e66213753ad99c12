"""Every private Triton name that we use is in this package."""

import triton

from millihenry.runtime import versions

versions.check("triton", triton.__version__)  # before any private name can fail to import
