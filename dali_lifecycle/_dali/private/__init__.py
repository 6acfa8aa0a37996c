"""The only code that touches DALI's private attributes. It checks that they are there."""
