"""Times tilings on a GPU, and fits the cost function to them."""
