"""What the exact, means and sparse solvers are made of."""
