"""From config keys to the backbones and networks that they name, and to the reading of texts."""
