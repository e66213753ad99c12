"""Associative scans at the level of tensors, before they are lowered: the public function, and gradients."""
