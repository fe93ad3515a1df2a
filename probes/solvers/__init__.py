"""How a probe's weights are found."""
