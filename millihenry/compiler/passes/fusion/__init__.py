"""The passes that merge nests, and what they share."""
