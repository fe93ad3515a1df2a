"""Texts or ready vectors with one label each. `loading.load_table` joins steps 1 to 3.

1. Rows      row_reader, over columns, rows, composing and conversations
2. Labels    labels
3. Splits    splits, over related and neighbours; sources
4. Batches   datamodule, over locating
Beside them  background, text_features, grading and streaming
"""
