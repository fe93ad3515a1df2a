"""The built-in warnings. Each function is named after its code, and listed in the registry."""
