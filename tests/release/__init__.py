"""What users of releases 0.1.0 to 0.3.0 rely on, held against samples that each release wrote.

A failure here means that a user's script, seed, checkpoint or index has changed its meaning. Mend
the package, and leave the samples and the cases that they were recorded from as they are.

A release's samples hold what it added or changed: its names, its kinds of loader and its stored
formats. All releases read the videos of the first, and 0.3.0 adds sound, images and shards.

These tests use public names only, so that they hold whatever becomes of the package's insides.
"""
