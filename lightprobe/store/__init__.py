"""What a run leaves on disk, and how it is read again.

One cell's result  result, over json_record and definitions
Its folder         files, which writes and reads `results.json`; identity
A study's cells    study, over current and frames
What they show     choice, comparison, and evidence for the warnings on a score
Earlier releases   upgrade
"""
