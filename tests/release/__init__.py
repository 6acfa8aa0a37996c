"""What users of release 0.1.0 rely on, held against samples that this release wrote.

A failure here means that a user's script, seed, checkpoint or index has changed its meaning. Mend
the package, and leave the samples and the cases that they were recorded from as they are.

These tests use public names only, so that they hold whatever becomes of the package's insides.
"""
