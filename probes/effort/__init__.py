"""The callbacks behind DIBS and MDL, and the formulas of their scores."""
