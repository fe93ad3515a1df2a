"""All that lightprobe knows of its earlier releases. Other modules know only today's format.

An old file is upgraded in memory as it is read, and is never rewritten. Nothing here needs torch.
"""
