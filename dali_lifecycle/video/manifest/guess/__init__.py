"""Repairs for text that people typed or pasted. They run only where the standard readers fail.

These rules exist because released programs rely on them. Add no more: where a file is not
understood, raise an error that names the line and the fix.
"""
