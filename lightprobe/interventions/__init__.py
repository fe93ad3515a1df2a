"""Does the model use what a probe reads? Each intervention is an edit, a control and a measure.

The pieces are read while a config is checked, so their files import torch only inside functions.
"""
