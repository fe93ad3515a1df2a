"""Does the model use what a probe reads? Each intervention is an edit, a control and a measure."""
