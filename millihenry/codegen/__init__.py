"""From IR to an artifact: tiling, the Triton emitter, the host program, and building binaries."""
